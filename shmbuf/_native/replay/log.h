/* An elastic buffer's log of bytes, which holds what only some rows have, such as their finals.
 *
 * Each lane appends to a block of its own, whose owner's word names the newest row that depends on
 * it. A block is unused once that row has aged out. So the log takes what the content needs, and
 * evicts rows only when it can neither reuse a block nor grow. */
#pragma once

#include "storage.h"

/* Finds room for that many bytes of the row, and locks their block. False if the log is damaged. */
bool log_take(struct store *store, const struct taker *taker, struct row row, size_t size,
              uint64_t *offset);

static inline void log_written(const struct store *store, uint64_t offset) {
    pool_unlock(&store->final_pool, offset / store->log_block_bytes);
}

/* Locks the first block from `*block` on that has memory, and that no row depends on. */
bool log_lock_unused(const struct store *store, uint64_t ticket, size_t *block);
