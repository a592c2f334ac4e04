#include "scratch.h"

#include <stdlib.h>

#define LEAST_MAP_SIZE 64
#define LANE_BITS 10

SCRATCH_ITEMS(groups, struct loaded_group)

/* The key's slot, or the empty one that it would get. */
static struct map_slot *map_slot(const struct word_map *map, uint64_t key) {
    for (size_t at = key * UINT64_C(0x9e3779b97f4a7c15) >> 32;; at++) {
        struct map_slot *slot = &map->slots[at & (map->size - 1)];
        if (slot->round != map->round || slot->key == key) {
            return slot;
        }
    }
}

static const uint32_t *map_find(const struct word_map *map, uint64_t key) {
    const struct map_slot *slot = map->used ? map_slot(map, key) : NULL;
    return slot && slot->round == map->round ? &slot->index : NULL;
}

/* Gives a key that it lacks the next index. */
static bool map_add(struct word_map *map, uint64_t key) {
    if (2 * map->used >= map->size) {
        size_t size = MAX(2 * map->size, (size_t)LEAST_MAP_SIZE);
        struct word_map larger = {calloc(size, sizeof *map->slots), size, map->used, 1};
        if (!larger.slots) {
            return false;
        }
        for (size_t at = 0; at < map->size; at++) {
            const struct map_slot *old = &map->slots[at];
            if (old->round == map->round) {
                *map_slot(&larger, old->key) = (struct map_slot){old->key, old->index, 1};
            }
        }
        free(map->slots);
        *map = larger;
    }
    *map_slot(map, key) = (struct map_slot){key, (uint32_t)map->used, map->round};
    map->used++;
    return true;
}

static void map_clear(struct word_map *map) {
    map->used = 0;
    if (!++map->round) {
        free(map->slots);
        *map = (struct word_map){0};
    }
}

void scratch_clear(struct scratch *scratch) {
    growing_clear(&scratch->memory);
    growing_clear(&scratch->reads);
    growing_clear(&scratch->groups);
    growing_clear(&scratch->rows);
    map_clear(&scratch->group_map);
    map_clear(&scratch->row_map);
    scratch->checked_reads = 0;
    scratch->out_of_memory = false;
}

void scratch_free(struct scratch *scratch) {
    free(scratch->memory.bytes);
    free(scratch->reads.bytes);
    free(scratch->groups.bytes);
    free(scratch->rows.bytes);
    free(scratch->group_map.slots);
    free(scratch->row_map.slots);
}

/* Returns the group's index. */
static uint32_t want_group(struct scratch *scratch, uint32_t lane, uint64_t location) {
    const uint32_t *known = map_find(&scratch->group_map, location);
    if (known) {
        return *known;
    }
    size_t count;
    struct file_read *read = scratch_reads(scratch, &count);
    if (count > scratch->checked_reads && read_takes(read + count - 1, location)) {
        read += count - 1;
    } else if ((read = (struct file_read *)growing_extend(&scratch->reads, sizeof *read))) {
        *read =
            (struct file_read){location, location_bytes(location), .start = scratch->memory.size};
        count++;
    }
    struct loaded_group *group =
        (struct loaded_group *)growing_extend(&scratch->groups, sizeof *group);
    if (!read || !group || !map_add(&scratch->group_map, location) ||
        !growing_extend(&scratch->memory, read->start + read->size - scratch->memory.size)) {
        scratch->out_of_memory = true;
        return NO_GROUP;
    }
    size_t start = read->start + location_offset(location) - location_offset(read->location);
    *group = (struct loaded_group){location, lane, (uint32_t)count - 1, start, 0};
    return (uint32_t)scratch->group_map.used - 1;
}

void scratch_want_row(struct scratch *scratch, size_t lane, uint64_t position, uint64_t location) {
    uint64_t key = position << LANE_BITS | lane;
    if (scratch->out_of_memory || map_find(&scratch->row_map, key)) {
        return;
    }
    struct loaded_row *row = (struct loaded_row *)growing_extend(&scratch->rows, sizeof *row);
    if (!row || !map_add(&scratch->row_map, key)) {
        scratch->out_of_memory = true;
        return;
    }
    *row = (struct loaded_row){position, (uint32_t)lane,
                               .group = location ? want_group(scratch, (uint32_t)lane, location)
                                                 : NO_GROUP};
}

void scratch_check(struct scratch *scratch, uint32_t salt, uint64_t newest) {
    size_t count, read_count;
    struct loaded_group *groups = scratch_groups(scratch, &count);
    const struct file_read *reads = scratch_reads(scratch, &read_count);
    for (; count && groups[count - 1].read >= scratch->checked_reads; count--) {
        struct loaded_group *group = &groups[count - 1];
        size_t end = reads[group->read].start + reads[group->read].filled;
        struct disk_place place = {salt, group->lane, location_segment(group->location, newest),
                                   location_offset(group->location)};
        group->size = group_checked_size(place, scratch->memory.bytes + group->start,
                                         end - MIN(end, group->start));
    }
    scratch->checked_reads = read_count;
}

static uint64_t word_from_end(const struct scratch *scratch, const struct loaded_group *group,
                              size_t index) {
    uint64_t value;
    memcpy(&value, scratch->memory.bytes + group->start + group->size - (index + 1) * sizeof value,
           sizeof value);
    return value;
}

/* Their locations are the words from the end, from 1 on. */
static size_t key_group_count(const struct scratch *scratch, const struct loaded_group *group) {
    return scratch->has_keys && group->size
               ? MIN(word_from_end(scratch, group, 0), group->size / GROUP_ALIGNMENT - 1)
               : 0;
}

void scratch_want_key(struct scratch *scratch, const struct loaded_row *row, uint64_t offset) {
    size_t count;
    const struct loaded_group *group = scratch_groups(scratch, &count) + row->group;
    uint64_t nearest = group->location; /* of those that begin before the key */
    for (size_t key = key_group_count(scratch, group); key; key--) {
        uint64_t location = word_from_end(scratch, group, key);
        if (offset - location_offset(location) < offset - location_offset(nearest)) {
            nearest = location;
        }
    }
    want_group(scratch, row->lane, nearest);
}

/* NULL unless it was asked for. */
static const struct loaded_group *key_group(const struct scratch *scratch,
                                            const struct loaded_group *group, size_t key) {
    size_t count;
    const uint32_t *index = map_find(&scratch->group_map, word_from_end(scratch, group, key));
    return index ? scratch_groups(scratch, &count) + *index : NULL;
}

/* The list of finals begins at `at`. False if they do not fit the group. */
static bool find_final(const struct scratch *scratch, const char *bytes, size_t at, size_t size,
                       size_t number, struct loaded_row *row) {
    const uint16_t *list = (const uint16_t *)(bytes + at);
    size_t count = at < size ? list[0] : 0, each = group_padded(scratch->final_bytes);
    at += group_padded((1 + count) * sizeof *list);
    if (at + count * each > size) {
        return false;
    }
    for (size_t i = 0; i < count && list[i + 1] <= number; i++) {
        row->final = list[i + 1] == number ? bytes + at + i * each : NULL;
    }
    return true;
}

static bool find_row(const struct scratch *scratch, const struct loaded_group *group,
                     struct loaded_row *row) {
    const char *bytes = scratch->memory.bytes + group->start;
    struct group_head head;
    memcpy(&head, bytes, sizeof head);
    uint32_t distance = (uint32_t)row->position - head.position;
    size_t step = distance / scratch->envs, env = distance % scratch->envs;
    size_t number = env * head.steps + step, rows = (size_t)head.steps * head.envs;
    if (row->lane != group->lane || step >= head.steps || env >= head.envs ||
        rows > (group->size - sizeof head) / scratch->row_bytes ||
        (scratch->final_bytes &&
         !find_final(scratch, bytes, sizeof head + group_padded(rows * scratch->row_bytes),
                     group->size, number, row))) {
        return false;
    }
    row->bytes = bytes + sizeof head + number * scratch->row_bytes;
    return true;
}

const struct file_read *scratch_place(const struct scratch *scratch, struct loaded_row *row) {
    size_t count;
    const struct loaded_group *group = scratch_groups(scratch, &count) + row->group;
    row->bytes = row->final = NULL;
    const struct file_read *reads = scratch_reads(scratch, &count);
    for (size_t key = key_group_count(scratch, group); key; key--) {
        const struct loaded_group *of_key = key_group(scratch, group, key);
        if (of_key && !of_key->size && of_key->read < scratch->checked_reads) {
            return reads + of_key->read;
        }
    }
    return group->size && find_row(scratch, group, row) ? NULL : reads + group->read;
}

const struct loaded_row *scratch_row(const struct scratch *scratch, size_t lane,
                                     uint64_t position) {
    size_t count;
    const uint32_t *index = map_find(&scratch->row_map, position << LANE_BITS | lane);
    return index ? scratch_rows(scratch, &count) + *index : NULL;
}

const char *scratch_entry(const struct scratch *scratch, const struct loaded_row *row,
                          uint64_t offset, size_t size) {
    size_t count;
    if (!row->bytes) {
        return NULL;
    }
    const struct loaded_group *own = scratch_groups(scratch, &count) + row->group, *group = own;
    for (size_t key = key_group_count(scratch, own);; group = key_group(scratch, own, key--)) {
        uint64_t within = group ? offset - location_offset(group->location) : 0;
        if (group && within <= group->size && size <= group->size - within) {
            return scratch->memory.bytes + group->start + within;
        }
        if (!key) {
            return NULL;
        }
    }
}
