/* A compressed value as it lies in the log, and the reference to it that its row has.
 *
 * A value is stored raw, or by LZ4, or by LZ4 after XOR with a key: an earlier entry of the same
 * block of the log. So a block depends on no other, and no value needs more than two decodings. */
#pragma once

#include "../kernels/copy.h"
#include "../kernels/random.h"
#include "locate.h"

/* A reference is the entry's offset. Above it is a bit for each check that the value fails, so that
 * the guard need not decode it. */
#define REFERENCE_OFFSET_BITS 48
#define REFERENCE_OFFSET_MASK ((UINT64_C(1) << REFERENCE_OFFSET_BITS) - 1)

/* Its bytes follow. They are raw if there are as many as the value has. */
struct entry_head {
    uint32_t size;
    uint32_t key_distance; /* back from this head, in bytes; 0 without a key */
    uint32_t checksum;     /* of its bytes */
    uint32_t stamp;        /* of the row, the column and the key, so that no other entry passes */
};

static inline uint32_t entry_stamp(const struct storage *storage, struct row row,
                                   const struct column *column, uint32_t key_checksum) {
    uint64_t place = (uint64_t)(column - storage->columns) << 32 | key_checksum;
    return (uint32_t)scramble(scramble((uint64_t)id_of(storage, row)) ^ place);
}

static inline size_t entry_bytes(size_t size) {
    return sizeof(struct entry_head) + (size + LOG_ALIGNMENT - 1) / LOG_ALIGNMENT * LOG_ALIGNMENT;
}

static inline uint64_t reference_in(const char *record, const struct column *column) {
    uint64_t reference;
    memcpy(&reference, record + column->offset, sizeof reference);
    return reference;
}

/* Copies the head of one of the row's entries or keys, and returns its bytes. NULL if that offset
 * has no entry for a value of that size. */
static inline const char *find_entry(const struct storage *storage, struct row row, uint64_t offset,
                                     size_t value_bytes, struct entry_head *head) {
    const char *at = offset % LOG_ALIGNMENT ? NULL : log_of_row(storage, row, offset, sizeof *head);
    if (!at) {
        return NULL;
    }
    prefetch_row(at, MIN(value_bytes, 8 * CACHE_LINE));
    memcpy(head, at, sizeof *head);
    __asm__("" : "+m"(*head)); /* so that the compiler uses the copy, and never reads again */
    return head->size <= value_bytes && log_of_row(storage, row, offset, sizeof *head + head->size)
               ? at + sizeof *head
               : NULL;
}
