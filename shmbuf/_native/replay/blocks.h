/* A lane as a chain of blocks: how its writer holds them, and how its rows are counted. */
#pragma once

#include "locate.h"

/* These three are for one pool, and take the row as that pool's table has it. */

/* Locks the block of a row that the lane has or is about to have. False if it was taken away. */
static inline bool block_resume_in(const struct pool *pool, uint64_t ticket, struct row row) {
    return pool_resume(pool, ticket, unit_number(pool, row.cell), row.lane,
                       row.position - row.offset, row.position);
}

/* Locks a block for the lane's next row, and moves `next` into it. DONE, CORRUPT or DISK_BEHIND.
 * `again`: an earlier attempt at that row may have left a block for it. */
enum outcome block_hold_in(struct store *store, const struct pool *pool, const struct taker *taker,
                           struct row *next, bool again);

static inline void block_unlock_in(const struct pool *pool, struct row row) {
    pool_unlock_stamped(pool, unit_number(pool, row.cell),
                        load_relaxed(&pool->lanes[row.lane].committed.position));
}

/* The same three for the row's cell and its bytes together. */

static inline bool block_resume(const struct store *store, uint64_t ticket, struct row row) {
    if (!block_resume_in(&store->block_pool, ticket, row)) {
        return false;
    }
    if (store->cached && !block_resume_in(&store->cache_pool, ticket, cached_row(store, row))) {
        block_unlock_in(&store->block_pool, row);
        return false;
    }
    return true;
}

static inline enum outcome block_hold(struct store *store, const struct taker *taker,
                                      struct row *next, bool again) {
    enum outcome outcome = block_hold_in(store, &store->block_pool, taker, next, again);
    if (outcome == DONE && store->cached) {
        struct row cached = cached_row(store, *next);
        CRASH_POINT("block.index_held");
        if ((outcome = block_hold_in(store, &store->cache_pool, taker, &cached, again)) != DONE) {
            block_unlock_in(&store->block_pool, *next);
        }
    }
    return outcome;
}

static inline void block_unlock(const struct store *store, struct row row) {
    if (store->cached) {
        block_unlock_in(&store->cache_pool, cached_row(store, row));
        CRASH_POINT("block.cache_unlocked");
    }
    block_unlock_in(&store->block_pool, row);
}

/* False when the counts make no sense. */
bool count_lane(const struct store *store, size_t lane, struct lane_counts *counts);
