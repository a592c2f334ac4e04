#include "extent.h"

#include "../kernels/copy.h"
#include "../replay/cache.h"
#include "entry_copier.h"
#include "index_entry.h"

#include <stdlib.h>

/* A group's head and its shape then take about 2% of it, and reading it seldom takes two pages. */
#define GROUP_BYTES 1024
#define MOST_GROUP_ROWS (2 * GROUP_BYTES)
#define CHUNK_BYTES ((size_t)512 << 10)
#define MOST_EXTENT_ROWS ((size_t)1 << 18)

struct extent_encoder {
    struct storage *storage;
    struct entry_copier copier; /* its log is the chunk of N.rows that is being encoded */
    bool published;
    struct row start;
    size_t steps, step, env; /* the extent's steps, and where its next group begins */
    struct disk_place place; /* of the extent */
    struct growing shapes, flags, priorities, index_entry;
};

struct extent_encoder *extent_encoder_new(struct storage *storage, uint32_t salt) {
    struct extent_encoder *encoder = malloc(sizeof *encoder);
    if (encoder) {
        *encoder = (struct extent_encoder){storage, .place.salt = salt};
        if (!entry_copier_init(&encoder->copier, storage, storage->lane_count * storage->envs)) {
            extent_encoder_free(encoder);
            return NULL;
        }
    }
    return encoder;
}

void extent_encoder_free(struct extent_encoder *encoder) {
    if (encoder) {
        entry_copier_free(&encoder->copier);
        free(encoder->shapes.bytes);
        free(encoder->flags.bytes);
        free(encoder->priorities.bytes);
        free(encoder->index_entry.bytes);
        free(encoder);
    }
}

static bool keeps_final(const struct storage *storage, struct row row) {
    return storage->final_bytes && has_final_obs(flags_at(storage, row.cell));
}

/* About what the row takes in a group, without any key. */
static size_t weight_of(const struct storage *storage, struct row row) {
    bool has_final = keeps_final(storage, row);
    size_t bytes = storage->row_bytes + has_final * storage->final_bytes;
    for (size_t c = 0; storage->largest_compressed && c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        struct entry_head head;
        if (column->compressed && (column->in_row || has_final)) {
            const char *record = column->in_row ? row_at(storage, row) : final_obs_of(storage, row);
            uint64_t offset = reference_in(record, column) & REFERENCE_OFFSET_MASK;
            bytes +=
                find_entry(storage, row, offset, column->size, &head) ? entry_bytes(head.size) : 0;
        }
    }
    return bytes;
}

/* Goes through up to `*count` rows that lie `stride` apart, until they weigh `enough`. Returns
 * their weight, and counts them. */
static size_t weigh(const struct storage *storage, struct row row, size_t stride, size_t *count,
                    size_t enough) {
    if (!storage->final_bytes && !storage->largest_compressed) {
        *count = MIN(*count, (enough - 1) / storage->row_bytes + 1);
        return *count * storage->row_bytes;
    }
    size_t bytes = 0, rows = 0;
    for (; rows < *count && bytes < enough; rows++, row = row_plus(storage, row, stride)) {
        bytes += weight_of(storage, row);
    }
    *count = rows;
    return bytes;
}

uint64_t extent_begin(struct extent_encoder *encoder, size_t lane, uint64_t start, uint64_t stop,
                      size_t most_bytes, uint64_t segment, uint64_t offset) {
    const struct storage *storage = encoder->storage;
    struct entry_copier *copier = &encoder->copier;
    /* Only what was published, and is followed by this extent, is sure to be in the segment. */
    copier->epoch +=
        !encoder->published || segment != encoder->place.segment || offset != copier->log_offset;
    copier->log_offset = offset;
    encoder->published = copier->damaged = false;
    encoder->place = (struct disk_place){encoder->place.salt, (uint32_t)lane, segment, offset};
    encoder->start = locate(storage, lane, start);
    size_t rows = MIN(stop - start, MOST_EXTENT_ROWS);
    weigh(storage, encoder->start, 1, &rows, MAX(most_bytes, 1u));
    encoder->steps = MAX(rows / storage->envs, 1u);
    encoder->step = encoder->env = 0;
    growing_clear(&encoder->copier.log);
    growing_clear(&encoder->shapes);
    return start + encoder->steps * storage->envs;
}

/* The group that is being written. `start` and `first_final` count in the chunk. */
struct group {
    struct row first;
    size_t env, start, first_final; /* the env is counted over all lanes */
    struct group_shape shape;
};

static struct group next_group(const struct extent_encoder *encoder) {
    const struct storage *storage = encoder->storage;
    struct row first =
        row_plus(storage, encoder->start, encoder->step * storage->envs + encoder->env);
    size_t steps = encoder->steps - encoder->step, envs = 1;
    size_t bytes = weigh(storage, first, storage->envs, &steps, GROUP_BYTES);
    while (steps == encoder->steps && bytes < GROUP_BYTES && encoder->env + envs < storage->envs) {
        size_t all = steps;
        bytes += weigh(storage, row_plus(storage, first, envs), storage->envs, &all, GROUP_BYTES);
        if (all < steps) {
            break;
        }
        envs++;
    }
    return (struct group){first, first.lane * storage->envs + encoder->env,
                          encoder->copier.log.size, .shape = {0, (uint16_t)steps, (uint16_t)envs}};
}

static size_t rows_in(const struct group *group) {
    return (size_t)group->shape.steps * group->shape.envs;
}

static struct row row_in(const struct storage *storage, const struct group *group, size_t number) {
    size_t steps = group->shape.steps;
    return row_plus(storage, group->first, number % steps * storage->envs + number / steps);
}

static void append_rows(struct extent_encoder *encoder, const struct group *group) {
    const struct storage *storage = encoder->storage;
    char *to = growing_extend_padded(&encoder->copier.log, rows_in(group) * storage->row_bytes);
    for (size_t env = 0; to && env < group->shape.envs; env++) {
        struct row row = row_plus(storage, group->first, env);
        for (size_t step = 0; step < group->shape.steps; step++, to += storage->row_bytes) {
            copy_one(to, row_at(storage, row), storage->row_bytes);
            row = step_after(storage, row);
        }
    }
}

/* `list` gets their count, and the number of each one's row. */
static void append_finals(struct extent_encoder *encoder, struct group *group, uint16_t *list) {
    const struct storage *storage = encoder->storage;
    struct growing *chunk = &encoder->copier.log;
    for (size_t number = 0; number < rows_in(group); number++) {
        if (keeps_final(storage, row_in(storage, group, number))) {
            list[++list[0]] = (uint16_t)number;
        }
    }
    growing_append(chunk, list, (1u + list[0]) * sizeof *list);
    group->first_final = chunk->size;
    for (size_t i = 1; i <= list[0]; i++) {
        growing_append(chunk, final_obs_of(storage, row_in(storage, group, list[i])),
                       storage->final_bytes);
    }
}

/* Appends the entries of the row or the final at that offset of the chunk, and points it at them.
 */
static void append_entries(struct extent_encoder *encoder, const struct group *group, size_t number,
                           size_t record, bool is_row) {
    const struct storage *storage = encoder->storage;
    struct growing *chunk = &encoder->copier.log;
    for (size_t c = 0; c < storage->column_count && !chunk->failed; c++) {
        const struct column *column = &storage->columns[c];
        if (column->compressed && column->in_row == is_row) {
            uint64_t reference =
                copy_entry(&encoder->copier, storage, group->env + number / group->shape.steps,
                           row_in(storage, group, number), column,
                           reference_in(chunk->bytes + record, column));
            memcpy(chunk->bytes + record + column->offset, &reference, sizeof reference);
        }
    }
}

static void append_log(struct extent_encoder *encoder, const struct group *group,
                       const uint16_t *list) {
    const struct storage *storage = encoder->storage;
    struct growing *chunk = &encoder->copier.log, *key_groups = &encoder->copier.key_groups;
    size_t record = group->start + sizeof(struct group_head);
    growing_clear(key_groups);
    for (size_t number = 0, finals = 0; number < rows_in(group); number++) {
        append_entries(encoder, group, number, record + number * storage->row_bytes, true);
        if (finals < list[0] && list[finals + 1] == number) {
            size_t final = group->first_final + finals++ * group_padded(storage->final_bytes);
            append_entries(encoder, group, number, final, false);
        }
    }
    uint64_t count = key_groups->size / sizeof count;
    growing_append(chunk, key_groups->bytes, key_groups->size);
    growing_append(chunk, &count, sizeof count);
    chunk->failed |= key_groups->failed;
}

static void close_group(struct extent_encoder *encoder, struct group *group) {
    char *bytes = encoder->copier.log.bytes + group->start;
    size_t size = encoder->copier.log.size - group->start;
    struct disk_place place = encoder->place;
    place.offset = encoder->copier.log_offset + group->start;
    group->shape.words = (uint32_t)(size / GROUP_ALIGNMENT);
    struct group_head head = {0, group->shape.words, (uint32_t)group->first.position,
                              group->shape.steps, group->shape.envs};
    memcpy(bytes, &head, sizeof head);
    head.checksum = checksum_at(place, bytes, size);
    memcpy(bytes, &head, sizeof head);
    growing_append(&encoder->shapes, &group->shape, sizeof group->shape);
    struct copied_key *keys = copied_keys(&encoder->copier, group->env);
    for (size_t i = 0; i < group->shape.envs * encoder->copier.keys_per_env; i++) {
        if (!keys[i].group) {
            keys[i].group = location_at(place.segment, place.offset, head.words);
        }
    }
    if ((encoder->step += group->shape.steps) == encoder->steps) {
        encoder->step = 0;
        encoder->env += group->shape.envs;
    }
}

enum outcome extent_next_bytes(struct extent_encoder *encoder, struct encoded_bytes *bytes) {
    const struct storage *storage = encoder->storage;
    encoder->copier.log_offset += encoder->copier.log.size;
    growing_clear(&encoder->copier.log);
    while (encoder->env < storage->envs && encoder->copier.log.size < CHUNK_BYTES) {
        if (copier_end(&encoder->copier) >= MOST_SEGMENT_BYTES) {
            return NO_ROOM;
        }
        struct group group = next_group(encoder);
        growing_extend(&encoder->copier.log, sizeof(struct group_head));
        append_rows(encoder, &group);
        uint16_t finals[1 + MOST_GROUP_ROWS];
        finals[0] = 0;
        if (storage->final_bytes) {
            append_finals(encoder, &group, finals);
        }
        if (storage->largest_compressed) {
            append_log(encoder, &group, finals);
        }
        if (encoder->copier.log.failed || encoder->copier.damaged) {
            return encoder->copier.damaged ? CORRUPT : NO_MEMORY;
        }
        close_group(encoder, &group);
    }
    *bytes = (struct encoded_bytes){encoder->copier.log.bytes, encoder->copier.log.size};
    return encoder->shapes.failed ? NO_MEMORY : DONE;
}

bool extent_index_entry(struct extent_encoder *encoder, struct encoded_bytes *bytes) {
    const struct storage *storage = encoder->storage;
    size_t rows = encoder->steps * storage->envs;
    size_t groups = encoder->shapes.size / sizeof(struct group_shape);
    growing_clear(&encoder->flags);
    growing_clear(&encoder->priorities);
    growing_clear(&encoder->index_entry);
    uint8_t *flags = (uint8_t *)growing_extend(&encoder->flags, rows);
    float *priorities =
        storage->first_priorities
            ? (float *)growing_extend(&encoder->priorities, rows * sizeof *priorities)
            : NULL;
    char *to = growing_extend(&encoder->index_entry, index_entry_most_bytes(rows, groups));
    if (!flags || !to || encoder->priorities.failed) {
        return false;
    }
    struct row row = encoder->start;
    for (size_t i = 0; i < rows; i++, row = row_plus(storage, row, 1)) {
        flags[i] = flags_at(storage, row.cell) & ~ROW_REPORTED;
        if (priorities) {
            priorities[i] = storage->first_priorities[row.cell];
        }
    }
    struct index_entry entry = {encoder->place,
                                encoder->start.position,
                                rows,
                                groups,
                                (struct group_shape *)encoder->shapes.bytes,
                                flags,
                                priorities};
    *bytes = (struct encoded_bytes){to, index_entry_encode(&entry, to)};
    return true;
}

void extent_publish(struct extent_encoder *encoder) {
    const struct storage *storage = encoder->storage;
    struct group_walk walk = {encoder->shapes.bytes, encoder->steps, storage->envs,
                              .offset = encoder->place.offset};
    for (; walk.env < walk.envs; walk_leave_group(&walk)) {
        walk_enter_group(&walk);
        uint64_t location = location_at(encoder->place.segment, walk.offset, walk.shape.words);
        for (size_t env = walk.env; env < walk.env + walk.shape.envs; env++) {
            struct row row = row_plus(storage, encoder->start, walk.step * storage->envs + env);
            for (size_t step = 0; step < walk.shape.steps; step++, row = step_after(storage, row)) {
                cache_set_location(storage, row, location);
            }
        }
    }
    store_relaxed(&storage->control[NEWEST_SEGMENT], encoder->place.segment);
    encoder->published = true;
}
