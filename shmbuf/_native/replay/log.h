/* A buffer's log of bytes, which holds final observations and compressed values.
 *
 * Each lane appends to a block of its own, whose owner's word names the newest row that depends on
 * it. A block is unused once that row has aged out. So the log takes what the content needs.
 *
 * When it can neither reuse a block nor grow, an elastic buffer evicts the oldest block's rows, and
 * all older rows of that lane too: dropping only the ends of episodes would bias every sample. Any
 * other buffer asks the monitor for room, and then fails the add. */
#pragma once

#include "../memory/limit_reader.h"
#include "locate.h"

/* Each array's pages may reach beyond its blocks. */
#define ROUNDING_BYTES ((uint64_t)64 << 10)

/* What a writer needs to take blocks, and to grow a pool. */
struct grower {
    struct taker taker;
    struct store *store;
    size_t lane;
    struct limit_reader *limits; /* on this process, to which its pages are charged */
    /* The sum of the floors, plus 1, when it last found no unused block in the log. */
    uint64_t floors_searched;
    bool out_of_room; /* why the log last failed to open, if it is not damaged */
};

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
