/* Reading compressed values out of the log, whatever has been written there meanwhile.
 *
 * An entry is copied, checked, and only then decoded, by LZ4's function that checks its bounds. */
#pragma once

#include "../kernels/copy.h"
#include "locate.h"

#define RECENT_VALUES 16

/* One call's scratch, and what it has decoded lately. Zero it before its first use. */
struct decoder {
    char *memory; /* an entry's bytes, then a key */
    uint64_t key_offset;
    uint32_t key_checksum;
    size_t key_bytes; /* 0 without a key */
    /* Where the current window's latest values went, since its stacks have most of them again. */
    struct recent {
        uint64_t reference, step;
        const struct column *column;
        const char *value;
    } recent[RECENT_VALUES];
    bool failed, out_of_memory;
};

void decoder_free(struct decoder *decoder);

/* Forgets the values, which may be overwritten from now on, and any failure. */
void decoder_begin_window(struct decoder *decoder);

/* Decodes what the reference names. If that is not the row's value of that column, `to` is left
 * with anything, and `failed` is set: the row is gone, or else damaged. */
void decode_value(struct decoder *decoder, const struct storage *storage, struct stored stored,
                  char *to);

static inline void read_value(struct decoder *decoder, const struct storage *storage,
                              struct stored stored, char *to) {
    if (stored.column->compressed) {
        decode_value(decoder, storage, stored, to);
    } else {
        copy_one(to, stored.at, stored.column->size);
    }
}

/* For the rare caller with no decoder: returns the value from malloc, or NULL. */
char *decode_whole(const struct storage *storage, struct stored stored);

/* Decodes an entry's bytes, and applies the key unless that is NULL. */
bool decode_bytes(const char *bytes, size_t size, const char *key, char *to, size_t value_bytes);
