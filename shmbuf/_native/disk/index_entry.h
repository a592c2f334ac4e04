/* The bytes of an entry in a segment's N.index. It describes one extent, which is consecutive steps
 * of one lane, and has all that a resume needs of them. After its head come:
 *
 * - the shape of each group, in the order of the file: by env, and then by step;
 * - the rows' first priorities as float32, unless all are -1;
 * - a byte of flags for each row or, if that is shorter, a u32 for each row that has any flags:
 *   `row << 8 | flags`;
 * - zeros up to a multiple of 4 bytes. */
#pragma once

#include "group.h"

#define INDEX_LANE_BITS 10

struct index_head {
    uint32_t checksum; /* of the place of its extent in N.rows, and then of all its other bytes */
    uint32_t size;
    uint64_t first;  /* position << 10 | lane */
    uint64_t offset; /* in N.rows */
    uint32_t rows, groups;
    uint32_t priorities; /* `rows`, or 0 */
    uint32_t flagged;    /* the rows that have any flags */
};

struct group_shape {
    uint32_t words;
    uint16_t steps, envs;
};

/* Goes through the shapes of an extent's groups, each of which begins at a step and an env. */
struct group_walk {
    const char *next_shape;
    size_t steps, envs; /* of the extent */
    size_t step, env;
    uint64_t offset;
    struct group_shape shape;
};

static inline void walk_leave_group(struct group_walk *walk) {
    walk->offset += (uint64_t)walk->shape.words * GROUP_ALIGNMENT;
    if ((walk->step += walk->shape.steps) == walk->steps) {
        walk->step = 0;
        walk->env += walk->shape.envs;
    }
}

/* False if it does not fit into what is left of the extent. */
static inline bool walk_enter_group(struct group_walk *walk) {
    struct group_shape *shape = &walk->shape;
    memcpy(shape, walk->next_shape, sizeof *shape);
    walk->next_shape += sizeof *shape;
    return shape->steps && shape->envs && walk->step + shape->steps <= walk->steps &&
           walk->env + shape->envs <= walk->envs &&
           (shape->envs == 1 || shape->steps == walk->steps) && walk->offset < MOST_SEGMENT_BYTES;
}

/* An entry's contents. The arrays have an item for each row, by position. */
struct index_entry {
    struct disk_place place;
    uint64_t position;
    size_t rows, group_count;
    const struct group_shape *groups;
    uint8_t *flags;
    float *priorities; /* may be NULL */
};

static inline size_t index_entry_most_bytes(size_t rows, size_t group_count) {
    return sizeof(struct index_head) + group_count * sizeof(struct group_shape) + 5 * rows + 3;
}

/* Returns its size. */
size_t index_entry_encode(const struct index_entry *entry, char *to);

/* Checks the entry at `bytes`, of a log with that salt and that many envs to a lane. Returns its
 * size, or 0 unless it lies whole and sound in `room`. `extent_bytes` is its size in N.rows. */
size_t index_entry_check(uint32_t salt, uint64_t segment, size_t envs, const char *bytes,
                         size_t room, struct index_head *head, uint64_t *extent_bytes);

/* Gives the flags, the first priority and the location of each row of an entry that has passed. */
void index_entry_decode(uint64_t segment, size_t envs, const char *bytes, uint8_t *flags,
                        float *priorities, uint64_t *locations);
