/* Private memory for the groups that some rows lie in, and the way from each row to its bytes.
 *
 * Clear it, ask for the rows, fill its reads and check them. With compression, then ask for the
 * keys, and fill and check the reads that they add. Last, place each row. */
#pragma once

#include "growing.h"

/* One stretch of a file, which has one group or several that lie side by side. */
struct file_read {
    uint64_t location; /* of its first group */
    size_t size;
    size_t start, filled; /* its place in the scratch memory, and the bytes that the file had */
    int error;            /* an errno */
};

struct loaded_group {
    uint64_t location;
    uint32_t lane, read;
    size_t start, size; /* the size is 0 unless it has passed its check */
};

#define NO_GROUP UINT32_MAX

struct loaded_row {
    uint64_t position;
    uint32_t lane, group;
    const char *bytes, *final; /* each NULL unless it has one */
};

/* From a word to an index. */
struct word_map {
    struct map_slot {
        uint64_t key;
        uint32_t index, round; /* it is empty unless the round is the map's */
    } *slots;
    size_t size, used;
    uint32_t round;
};

struct scratch {
    size_t envs, row_bytes, final_bytes;
    bool has_keys;
    struct growing memory, reads, groups, rows;
    struct word_map group_map, row_map;
    size_t checked_reads; /* the later ones are still to be filled */
    bool out_of_memory;
};

#define SCRATCH_ITEMS(name, type)                                                                  \
    static inline type *scratch_##name(const struct scratch *scratch, size_t *count) {             \
        *count = scratch->name.size / sizeof(type);                                                \
        return (type *)scratch->name.bytes;                                                        \
    }
SCRATCH_ITEMS(reads, struct file_read)
SCRATCH_ITEMS(rows, struct loaded_row)

/* Lets the read cover that group too, if it begins inside it or right after it. */
static inline bool read_takes(struct file_read *read, uint64_t location) {
    uint64_t distance = ((location >> LOCATION_SIZE_BITS) - (read->location >> LOCATION_SIZE_BITS));
    if (!read->size || distance > read->size / GROUP_ALIGNMENT) {
        return false;
    }
    read->size = MAX(read->size, distance * GROUP_ALIGNMENT + location_bytes(location));
    return true;
}

void scratch_clear(struct scratch *scratch);
void scratch_free(struct scratch *scratch);

/* A location of 0 says that the row is gone. */
void scratch_want_row(struct scratch *scratch, size_t lane, uint64_t position, uint64_t location);

/* Checks the groups of the reads that are new. `newest` is a recent segment's number. */
void scratch_check(struct scratch *scratch, uint32_t salt, uint64_t newest);

/* Asks for the group that has the row's key at that offset of its file. Rows must be placed anew.
 */
void scratch_want_key(struct scratch *scratch, const struct loaded_row *row, uint64_t offset);

/* Finds the row's bytes. Returns NULL, or the read that should have had them or their keys. */
const struct file_read *scratch_place(const struct scratch *scratch, struct loaded_row *row);

/* NULL unless the row was asked for. */
const struct loaded_row *scratch_row(const struct scratch *scratch, size_t lane, uint64_t position);

/* That many bytes at an offset of the row's file, or NULL unless its group or its keys have them.
 */
const char *scratch_entry(const struct scratch *scratch, const struct loaded_row *row,
                          uint64_t offset, size_t size);
