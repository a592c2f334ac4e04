/* Room for the final observations of a buffer that stores observations once.
 *
 * A fixed lane has a circle of finals, and a pool has one for all its lanes, or a log. When a final
 * is reused its row goes, and all older rows of that lane too: dropping only the ends of episodes
 * would bias every sample. */
#pragma once

#include "log.h"

/* The oldest position that a fixed lane can keep once its next `count` finals are reused. */
uint64_t finals_floor(const struct store *store, size_t lane, struct span held, size_t count);

/* Gives the next final to the row, and returns where to write it, or NULL if the pool is damaged.
 * A fixed lane's writer must have claimed up to `finals_floor`. */
char *final_take(struct store *store, struct grower *grower, struct row row);

static inline void final_written(const struct store *store, struct row row) {
    if (is_elastic(store)) {
        uint64_t offset = MIN(load_relaxed(&store->final_offsets[row.cell]), store->log_bytes - 1);
        pool_unlock(&store->final_pool, offset / store->log_block_bytes);
    } else if (is_pooled(store)) {
        pool_unlock(&store->final_pool, final_index(store, row));
    }
}
