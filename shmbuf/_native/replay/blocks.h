/* A lane as a chain of blocks: how its writer holds them, and how its rows are counted. */
#pragma once

#include "locate.h"

/* Locks the block of a row that the lane has or is about to have. False if it was taken away. */
static inline bool block_resume(const struct store *store, uint64_t ticket, struct row row) {
    return pool_resume(&store->block_pool, ticket, block_of(store, row), row.lane,
                       row.position - row.offset, row.position);
}

/* Locks a block for the lane's next row, and moves `next` into it. False if the pool is damaged.
 * `again`: an earlier attempt at that row may have left a block for it. */
bool block_hold(struct store *store, const struct taker *taker, struct row *next, bool again);

static inline void block_unlock(const struct store *store, struct row row) {
    pool_unlock(&store->block_pool, block_of(store, row));
}

/* False when the counts make no sense. */
bool count_lane(const struct store *store, size_t lane, struct lane_counts *counts);
