#include "encoder.h"

#include "../kernels/codec.h"
#include "compressed.h"

#include <stdlib.h>
#include <string.h>

#define REVIEW_EVERY 4
/* A new key must pay for itself within this many values. */
#define KEY_PAYBACK 16
#define LEAST_PAUSE 8
#define MOST_PAUSE 1024

/* Bytes that are ready for the log. */
struct encoded {
    const char *bytes;
    size_t size;
    bool keyed, is_key;
};

static bool has_series(const struct column *column) {
    return column->compressed && column->in_row;
}

bool encoder_init(struct encoder *encoder, const struct storage *storage) {
    size_t step_bytes = 0;
    for (size_t c = 0; c < storage->column_count; c++) {
        step_bytes +=
            has_series(&storage->columns[c]) ? storage->envs * storage->columns[c].size : 0;
    }
    *encoder = (struct encoder){0};
    if (!step_bytes) {
        return true;
    }
    size_t count = 0;
    for (size_t c = 0; c < storage->column_count; c++) {
        count = has_series(&storage->columns[c]) ? storage->columns[c].series + 1 : count;
    }
    encoder->series = calloc(count * storage->envs, sizeof *encoder->series);
    char *next = encoder->memory = malloc(3 * (step_bytes + storage->largest_compressed));
    encoder->borrowers = calloc(storage->column_count, sizeof *encoder->borrowers);
    if (!next || !encoder->series || !encoder->borrowers) {
        return false;
    }
    for (size_t c = 0; c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (column->role == ROLE_NEXT && column->source != c) {
            encoder->borrowers[c] = encoder->borrowers[column->source];
            encoder->borrowers[column->source] = column;
        }
    }
    for (size_t i = 0; i < 3; i++, next += storage->largest_compressed) {
        encoder->scratch[i] = next;
    }
    for (const struct column *column = storage->columns;
         column < storage->columns + storage->column_count; column++) {
        for (size_t env = 0; has_series(column) && env < storage->envs; env++) {
            encoder->series[column->series * storage->envs + env] = (struct series){
                .key = next, .earlier = next + column->size, .stored_key = next + 2 * column->size};
            next += 3 * column->size;
        }
    }
    return true;
}

void encoder_free(struct encoder *encoder) {
    free(encoder->series);
    free(encoder->memory);
    free(encoder->borrowers);
}

static bool is_paused(struct pause *pause) {
    return pause->left ? (pause->left--, true) : false;
}

static void begin_pause(struct pause *pause) {
    pause->left = pause->length = MIN(MAX(2 * pause->length, LEAST_PAUSE), MOST_PAUSE);
}

/* Returns the size, or 0 if that is more than `room`. */
static size_t squeeze(const char *value, size_t size, char *to, size_t room) {
    return (size_t)MAX(lz4_compress(value, to, (int)size, (int)room), 0);
}

static struct encoded alone(const char *value, size_t size, char *scratch) {
    size_t squeezed = squeeze(value, size, scratch, size - size / 16 - 1);
    return squeezed ? (struct encoded){.bytes = scratch, .size = squeezed}
                    : (struct encoded){.bytes = value, .size = size};
}

/* Compresses the XOR of a value with its key. The result must be at most half the value's size, so
 * that with its key it never takes more than the raw value. */
static size_t squeeze_difference(struct encoder *encoder, const char *value, const char *key,
                                 size_t size, char *to) {
    xor_bytes(encoder->scratch[0], value, key, size);
    return squeeze(encoder->scratch[0], size, to, size / 2);
}

static void set_key(struct series *series, size_t size) {
    struct encoded key = alone(series->key, size, series->stored_key);
    if (key.bytes != series->stored_key) {
        memcpy(series->stored_key, key.bytes, size);
    }
    series->key_size = (uint32_t)key.size;
    series->key_checksum = checksum(series->stored_key, key.size);
    series->key_tenancy = 0;
}

static struct encoded as_new_key(struct series *series, const char *value, size_t size) {
    memcpy(series->key, value, size);
    memcpy(series->earlier, value, size);
    set_key(series, size);
    return (struct encoded){series->stored_key, series->key_size, .is_key = true};
}

/* Tries a key of the bytes that have not changed since the last review. */
static void review_key(struct encoder *encoder, struct series *series, const char *value,
                       size_t size, struct encoded *difference) {
    char *candidate = encoder->scratch[2];
    keep_steady_bytes(candidate, value, series->earlier, series->key, size);
    /* The earlier value is not needed any more, so its memory can hold the trial. */
    size_t tried = squeeze_difference(encoder, value, candidate, size, series->earlier);
    if (tried && tried < difference->size &&
        (difference->size - tried) * KEY_PAYBACK > series->key_size) {
        memcpy(series->key, candidate, size);
        set_key(series, size);
        series->gain -= series->key_size;
        memcpy(encoder->scratch[1], series->earlier, difference->size = tried);
    }
    memcpy(series->earlier, value, size);
}

static struct encoded without_key(struct encoder *encoder, struct series *series, const char *value,
                                  size_t size) {
    if (is_paused(&series->lz4)) {
        return (struct encoded){.bytes = value, .size = size};
    }
    struct encoded encoded = alone(value, size, encoder->scratch[1]);
    if (encoded.size == size) {
        begin_pause(&series->lz4);
    } else {
        series->lz4.length = 0;
    }
    return encoded;
}

static struct encoded encode_next(struct encoder *encoder, struct series *series, const char *value,
                                  size_t size) {
    if (!series->keyed) {
        if (is_paused(&series->keys)) {
            return without_key(encoder, series, value, size);
        }
        series->keyed = true;
        series->since_review = 0;
        series->gain = 0;
        return as_new_key(series, value, size);
    }
    struct encoded difference = {encoder->scratch[1], .keyed = true};
    difference.size = squeeze_difference(encoder, value, series->key, size, encoder->scratch[1]);
    bool due = ++series->since_review >= REVIEW_EVERY;
    if (difference.size && due) {
        review_key(encoder, series, value, size, &difference);
        series->since_review = 0;
    }
    /* Without a key, the value would take about what its key does. */
    int64_t saved = difference.size ? (int64_t)series->key_size - (int64_t)difference.size
                                    : -(int64_t)series->key_size / 2;
    series->gain = MIN(series->gain + saved, 4 * (int64_t)series->key_size);
    if (series->gain < 0) {
        series->keyed = false;
        begin_pause(&series->keys);
        return without_key(encoder, series, value, size);
    }
    if (series->gain == 4 * (int64_t)series->key_size) {
        series->keys.length = 0;
    }
    bool new_scene = !difference.size || (due && difference.size > series->key_size / 2);
    return new_scene ? as_new_key(series, value, size) : difference;
}

/* A final ends its episode, so it uses the series' key and does not update it. */
static struct encoded encode_final_obs(struct encoder *encoder, const struct series *series,
                                       const char *value, size_t size) {
    struct encoded difference = {encoder->scratch[1], .keyed = true};
    if (series->keyed && (difference.size = squeeze_difference(encoder, value, series->key, size,
                                                               encoder->scratch[1]))) {
        return difference;
    }
    return series->lz4.left ? (struct encoded){.bytes = value, .size = size}
                            : alone(value, size, encoder->scratch[1]);
}

static uint64_t put_entry(struct storage *storage, struct log_place *place, struct entry_head head,
                          const char *bytes) {
    uint64_t offset = log_append(storage, place, entry_bytes(head.size));
    fence_for_large_values(storage);
    memcpy(storage->log + offset, &head, sizeof head);
    memcpy(storage->log + offset + sizeof head, bytes, head.size);
    CRASH_POINT("encode.entry_written");
    return offset;
}

/* A row's value is also the next value of the row before, and so has that column's checks too. */
static uint64_t failed_checks(const struct encoder *encoder, const struct storage *storage,
                              const struct column *column, const char *value) {
    uint64_t bits = 0;
    for (const struct column *other = column; other;
         other = column->role == ROLE_NEXT ? NULL : encoder->borrowers[other - storage->columns]) {
        if (other->value_checks && !checklist_passes(other->value_checks, value)) {
            bits |= UINT64_C(1) << (REFERENCE_OFFSET_BITS + other->check_bit);
        }
    }
    return bits;
}

bool encode_value(struct encoder *encoder, struct storage *storage, struct grower *grower,
                  const struct column *column, struct row row, const char *value,
                  uint64_t *reference) {
    struct series *series =
        &encoder->series[column->series * storage->envs + row.position % storage->envs];
    struct encoded encoded = column->in_row
                                 ? encode_next(encoder, series, value, column->size)
                                 : encode_final_obs(encoder, series, value, column->size);
    struct entry_head head = {(uint32_t)encoded.size, 0, checksum(encoded.bytes, encoded.size), 0};
    size_t bytes = entry_bytes(encoded.size);
    struct log_place place;
    if (!log_open(storage, grower, row, bytes, &place)) {
        return false;
    }
    if (encoded.keyed && series->key_tenancy != place.tenancy) {
        log_close(storage, &place);
        if (!log_open(storage, grower, row, bytes + entry_bytes(series->key_size), &place)) {
            return false;
        }
        struct entry_head key = {series->key_size, 0, series->key_checksum, 0};
        series->key_offset = put_entry(storage, &place, key, series->stored_key);
        series->key_tenancy = place.tenancy;
    }
    head.key_distance =
        encoded.keyed ? (uint32_t)(log_end(storage, &place) - series->key_offset) : 0;
    head.stamp = entry_stamp(storage, row, column, encoded.keyed ? series->key_checksum : 0);
    uint64_t offset = put_entry(storage, &place, head, encoded.bytes);
    log_close(storage, &place);
    if (encoded.is_key) {
        series->key_offset = offset;
        series->key_tenancy = place.tenancy;
    }
    *reference = offset | failed_checks(encoder, storage, column, value);
    return true;
}
