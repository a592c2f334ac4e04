/* Compressing one lane's values into the log.
 *
 * For each env it keeps a key, made of the bytes that have lately stayed the same. In a game that
 * is the background, so only what moves is left after XOR. Keys are given up for a while where they
 * do not pay, as for unrelated values, and so is LZ4 itself, as for noise. */
#pragma once

#include "log.h"

/* A back-off, counted in values. It doubles each time that a way of compressing does not pay. */
struct pause {
    uint32_t left, length;
};

/* One env's values of one column. */
struct series {
    char *key, *earlier; /* the second is the value at the last review */
    char *stored_key;    /* as the log has it */
    uint32_t key_size, key_checksum;
    uint64_t key_offset, key_tenancy; /* the second is 0 until the log has it */
    uint32_t since_review;
    int64_t gain; /* the bytes that keys have saved lately */
    bool keyed;
    struct pause keys, lz4;
};

struct encoder {
    struct series *series; /* by column and env */
    char *memory, *scratch[3];
    /* By column, a chain from it through the columns that borrow its values. NULL ends it. */
    const struct column **borrowers;
};

bool encoder_init(struct encoder *encoder, const struct storage *storage);
void encoder_free(struct encoder *encoder);

/* Stores the row's value of that column, or of its final. False if `log_open` fails. */
bool encode_value(struct encoder *encoder, struct storage *storage, struct grower *grower,
                  const struct column *column, struct row row, const char *value,
                  uint64_t *reference);
