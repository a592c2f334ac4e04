/* A lane as a chain of blocks: how its writer holds them, and how its rows are counted. */
#pragma once

#include "locate.h"

/* A row in one of the pools, and its block there. A writer keeps it, to avoid dividing again. */
struct row_place {
    struct row row;
    size_t block;
};

static inline struct row_place place_in(const struct pool *pool, size_t lane, uint64_t position) {
    struct row row = locate_in(pool, lane, position);
    return (struct row_place){row, unit_number(pool, row.cell)};
}

static inline size_t rows_left_in_block(const struct pool *pool, const struct row_place *place) {
    return pool->unit_rows - place->row.offset;
}

/* `count` must not lead beyond the block's end. */
static inline void place_advance(const struct pool *pool, struct row_place *place, size_t count) {
    struct row *row = &place->row;
    if (count < rows_left_in_block(pool, place)) {
        *row =
            (struct row){row->position + count, row->cell + count, row->offset + count, row->lane};
    } else {
        *place = place_in(pool, row->lane, row->position + count);
    }
}

/* Locks the block of a row that the lane has or is about to have. False if it was taken away. */
static inline bool block_resume(const struct pool *pool, uint64_t ticket,
                                const struct row_place *place) {
    struct row row = place->row;
    return pool_resume(pool, ticket, place->block, row.lane, row.position - row.offset,
                       row.position);
}

/* Locks a block for the lane's next row, and moves `next` into it. DONE, CORRUPT or DISK_BEHIND.
 * `again`: an earlier attempt at that row may have left a block for it. */
enum outcome block_take(struct storage *storage, const struct pool *pool, const struct taker *taker,
                        struct row_place *next, bool again);

static inline enum outcome block_hold(struct storage *storage, const struct pool *pool,
                                      const struct taker *taker, struct row_place *next,
                                      bool again) {
    return next->row.offset && !again && block_resume(pool, taker->ticket, next)
               ? DONE
               : block_take(storage, pool, taker, next, again);
}

static inline void block_unlock(const struct pool *pool, const struct row_place *place) {
    pool_unlock_stamped(pool, place->block,
                        load_relaxed(&pool->lanes[place->row.lane].committed.position));
}

/* False when the counts make no sense. */
bool count_lane(const struct storage *storage, size_t lane, struct lane_counts *counts);
