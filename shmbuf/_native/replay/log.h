/* A buffer's log of bytes, which holds final observations and compressed values.
 *
 * Each lane appends to a block of its own, whose owner's word names the newest row that depends on
 * it. A block is unused once that row has aged out. So the log takes what the content needs.
 *
 * When it can neither reuse a block nor grow, an elastic buffer evicts the oldest block's rows, and
 * all older rows of that lane too: dropping only the ends of episodes would bias every sample. Any
 * other buffer asks the monitor for room, and then fails the add. */
#pragma once

#include "elastic.h"

/* A locked block, with room at its end. */
struct log_place {
    size_t block, used;
    uint64_t tenancy; /* changes whenever the block is taken anew, and is never 0 */
};

/* Locks a block with room for that many bytes of the row. False if the log is damaged, or the
 * writer is `out_of_room`. */
bool log_open(struct store *store, struct grower *grower, struct row row, size_t size,
              struct log_place *place);

static inline uint64_t log_end(const struct store *store, const struct log_place *place) {
    return place->block * store->log_block_bytes + place->used;
}

/* Takes some of the room, and returns its offset. */
uint64_t log_append(struct store *store, struct log_place *place, size_t size);

static inline void log_close(const struct store *store, const struct log_place *place) {
    pool_unlock(&store->log_pool, place->block);
}

/* Locks the block whose rows are the oldest, and evicts them. */
bool log_lock_oldest(struct store *store, uint64_t ticket, size_t *block);

/* Locks the first block from `*block` on that has memory, and that no row depends on. */
bool log_lock_unused(const struct store *store, uint64_t ticket, size_t *block);
