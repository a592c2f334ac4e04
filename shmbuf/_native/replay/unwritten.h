/* The rows that are not on disk yet. Writers keep their bytes within the room that the cache always
 * has, so the monitor can give all other blocks back at once. See cache.h. */
#pragma once

#include "locate.h"

/* Whether the arena has a live owner. Without one, there is no flusher and no monitor. */
bool cache_has_owner(const struct storage *storage);

/* The rows that the flusher may write now, in whole steps. They are whole if the first is still
 * intact once they have been copied. */
struct span cache_unwritten(const struct storage *storage, size_t lane);

/* The memory that the flusher can free. */
uint64_t cache_unwritten_bytes(const struct storage *storage);

/* Whether a writer may go on: DONE, DISK_BEHIND or DISK_FAILED. */
enum outcome cache_count_and_admit(const struct storage *storage);

static inline enum outcome cache_admit(const struct storage *storage) {
    return load_relaxed(&storage->control[DISK_ERROR]) ? DISK_FAILED
           : (int64_t)load_relaxed(&storage->control[UNWRITTEN_CREDIT]) > 0
               ? DONE
               : cache_count_and_admit(storage);
}

/* For a writer that has taken a block of that pool. */
void cache_charge_block(const struct storage *storage, const struct pool *pool);
