#include "decoder.h"

#include "../kernels/codec.h"
#include "../memory/sigbus.h"
#include "compressed.h"

#include <stdlib.h>
#include <string.h>

void decoder_free(struct decoder *decoder) {
    free(decoder->memory);
}

void decoder_begin_window(struct decoder *decoder) {
    memset(decoder->recent, 0, sizeof decoder->recent);
    decoder->failed = false;
}

bool decode_bytes(const char *bytes, size_t size, const char *key, char *to, size_t value_bytes) {
    if (size == value_bytes) {
        memcpy(to, bytes, size);
    } else if (size > value_bytes ||
               lz4_decompress(bytes, to, (int)size, (int)value_bytes) != (int)value_bytes) {
        return false;
    }
    if (key) {
        xor_bytes(to, to, key, value_bytes);
    }
    return true;
}

/* Raw bytes need no decoder, so they go straight to their place. */
static bool read_entry(const struct decoder *decoder, const struct storage *storage, struct row row,
                       const char *stored, struct entry_head head, const char *key, char *to,
                       size_t value_bytes) {
    bool raw = head.size == value_bytes && !key;
    char *copy = raw ? to : decoder->memory;
    return copy_with_checksum(copy, stored, head.size) == head.checksum &&
           (raw || (row_is_intact(storage, row.lane, row.position) &&
                    decode_bytes(copy, head.size, key, to, value_bytes)));
}

static bool read_key(struct decoder *decoder, const struct storage *storage, struct row row,
                     uint64_t offset, size_t value_bytes) {
    struct entry_head head;
    const char *stored = find_entry(storage, row, offset, value_bytes, &head);
    if (!stored || head.key_distance) {
        return false;
    }
    if (decoder->key_bytes == value_bytes && decoder->key_offset == offset &&
        decoder->key_checksum == head.checksum) {
        return true;
    }
    char *key = decoder->memory + storage->largest_compressed;
    decoder->key_bytes = 0; /* in case the read is abandoned */
    bool read = read_entry(decoder, storage, row, stored, head, NULL, key, value_bytes);
    decoder->key_bytes = read ? value_bytes : 0;
    decoder->key_offset = offset;
    decoder->key_checksum = head.checksum;
    return read;
}

static bool decode(struct decoder *decoder, const struct storage *storage,
                   const struct column *column, struct row row, uint64_t offset, char *to) {
    struct entry_head head;
    if (!decoder->memory && !(decoder->memory = malloc(2 * storage->largest_compressed))) {
        decoder->out_of_memory = true;
        return false;
    }
    const char *stored = find_entry(storage, row, offset, column->size, &head);
    if (!stored) {
        return false;
    }
    bool keyed = head.key_distance;
    return (!keyed || read_key(decoder, storage, row, offset - head.key_distance, column->size)) &&
           head.stamp == entry_stamp(storage, row, column, keyed ? decoder->key_checksum : 0) &&
           read_entry(decoder, storage, row, stored, head,
                      keyed ? decoder->memory + storage->largest_compressed : NULL, to,
                      column->size);
}

void decode_value(struct decoder *decoder, const struct storage *storage, struct stored stored,
                  char *to) {
    const struct column *column = stored.column;
    struct row row = stored.row;
    uint64_t reference;
    memcpy(&reference, stored.at, sizeof reference);
    size_t step = row.position / storage->envs;
    struct recent *recent = &decoder->recent[(step + 7 * column->series) % RECENT_VALUES];
    if (recent->column == column && recent->reference == reference && recent->step == step) {
        memmove(to, recent->value, column->size);
    } else if (decode(decoder, storage, column, row, reference & REFERENCE_OFFSET_MASK, to)) {
        *recent = (struct recent){reference, step, column, to};
    } else {
        decoder->failed = true;
    }
}

static void free_decoder(void *decoder) {
    decoder_free(decoder);
}

char *decode_whole(const struct storage *storage, struct stored stored) {
    struct decoder decoder = {0};
    char *value = malloc(stored.column->size);
    if (value) {
        struct cleanup of_value, of_decoder;
        cleanup_push(&of_value, free, value);
        cleanup_push(&of_decoder, free_decoder, &decoder);
        decode_value(&decoder, storage, stored, value);
        cleanup_pop(&of_decoder);
        cleanup_pop(&of_value);
    }
    decoder_free(&decoder);
    if (decoder.failed) {
        free(value);
        return NULL;
    }
    return value;
}
