/* The rows that are not on disk yet. Writers keep their bytes within the room that the cache always
 * has, so the monitor can give all other blocks back at once. See cache.h. */
#pragma once

#include "locate.h"

/* Whether the arena has a live owner. Without one, there is no flusher and no monitor. */
bool cache_has_owner(const struct store *store);

/* The rows that the flusher may write now, in whole steps. They are whole if the first is still
 * intact once they have been copied. */
struct span cache_unwritten(const struct store *store, size_t lane);

/* The memory that the flusher can free. */
uint64_t cache_unwritten_bytes(const struct store *store);

/* Whether a writer may go on: DONE, DISK_BEHIND or DISK_FAILED. */
enum outcome cache_count_and_admit(const struct store *store);

static inline enum outcome cache_admit(const struct store *store) {
    return load_relaxed(&store->control[DISK_ERROR]) ? DISK_FAILED
           : (int64_t)load_relaxed(&store->control[UNWRITTEN_CREDIT]) > 0
               ? DONE
               : cache_count_and_admit(store);
}

/* For a writer that has taken a block of that pool. */
void cache_charge_block(const struct store *store, const struct pool *pool);
