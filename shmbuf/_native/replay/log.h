/* A buffer's log of bytes, which holds final observations and compressed values.
 *
 * Each lane appends to a block of its own, whose owner's word names the newest row that depends on
 * it. A block is unused once that row has aged out. So the log takes what the content needs.
 *
 * When it can neither reuse a block nor grow, an elastic buffer evicts the oldest block's rows, and
 * all older rows of that lane too: dropping only the ends of episodes would bias every sample. Any
 * other buffer asks the monitor for room, and then fails the add. With a store it evicts rows from
 * the cache alone, and only written ones. */
#pragma once

#include "../memory/limit_reader.h"
#include "locate.h"

/* Slack for rounding, since each of a block's arrays is reserved in whole pages. */
#define ROUNDING_BYTES ((uint64_t)64 << 10)

/* What a writer needs to take blocks, and to grow a pool. */
struct grower {
    struct taker taker;
    struct storage *storage;
    size_t lane;
    struct limit_reader *limits; /* on this process, to which its pages are charged */
    /* The sum of the floors, plus 1, when it last found no unused block in the log. */
    uint64_t floors_searched;
    enum outcome failure; /* NO_ROOM or DISK_BEHIND, if that is why the log failed to open */
    bool insists;         /* it must grow now, so it may take most of the cushion */
    bool has_asked;       /* for room, and the monitor had not answered when it last looked */
    bool is_patient;      /* it has no timeout, and runs in the monitor's own process */
};

/* A locked block, with room at its end. */
struct log_place {
    size_t block, used;
    uint64_t tenancy; /* changes whenever the block is taken anew, and is never 0 */
};

/* Locks a block with room for that many bytes of the row. False if the log is damaged, or the
 * grower has a `failure`. */
bool log_open(struct storage *storage, struct grower *grower, struct row row, size_t size,
              struct log_place *place);

static inline uint64_t log_end(const struct storage *storage, const struct log_place *place) {
    return place->block * storage->log_block_bytes + place->used;
}

/* Takes some of the room, and returns its offset. */
uint64_t log_append(struct storage *storage, struct log_place *place, size_t size);

static inline void log_close(const struct storage *storage, const struct log_place *place) {
    pool_unlock(&storage->log_pool, place->block);
}

/* With a store, frees the blocks that a failed add or a dead writer took for rows that it never
 * committed. Those rows will not be written, so nobody else could evict them. */
void log_free_uncommitted(const struct storage *storage, uint64_t ticket, size_t lane);

/* For a writer that must grow to keep its rows. Asks the monitor for that much room, and returns
 * once elastic buffers have freed what they can. False if the monitor has not answered soon, as
 * when the owner is stopped. The add must then wait under its timeout, as it does for the disk. */
bool ask_for_room(struct grower *grower, uint64_t bytes);

/* Locks the block whose rows are the oldest, and evicts them. */
bool log_lock_oldest(struct storage *storage, uint64_t ticket, size_t *block);

/* Locks the first block from `*block` on that has memory, and that no row depends on. */
bool log_lock_unused(const struct storage *storage, uint64_t ticket, size_t *block);
