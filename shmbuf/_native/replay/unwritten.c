#include "unwritten.h"

#include "../futex.h"

#define OWNER_BYTE TICKET_LIMIT

/* Of the room for unwritten rows: what writers may take between two counts, and what wakes the
 * flusher, so that writing overlaps adding. */
#define CREDIT_DIVISOR 8
#define WAKING_DIVISOR 4

bool cache_has_owner(const struct store *store) {
    return byte_is_locked(store->block_pool.probe_descriptor, OWNER_BYTE);
}

/* A step's pending values are withdrawn only after its finals are whole. */
struct span cache_unwritten(const struct store *store, size_t index) {
    struct lane *lane = &store->lanes[index];
    uint64_t end = load_acquire(&lane->committed.position); /* [commit] */
    end -= pending_of(store, index, end) ? MIN(end, store->envs) : 0;
    return (struct span){MIN(lane_evictable_end(lane), end), end};
}

static uint64_t unwritten_in_log(const struct store *store) {
    const struct pool *pool = &store->log_pool;
    uint64_t bytes = 0;
    for (size_t block = 0; (block = pool_next_reserved(pool, block)) < pool->count; block++) {
        struct owner last;
        if (pool_owner(pool, block, &last) &&
            last.position >= lane_evictable_end(&store->lanes[last.lane]) &&
            last.position < cache_unwritten(store, last.lane).end) {
            bytes += store->log_block_bytes;
        }
    }
    return bytes;
}

static uint64_t unwritten_rows(const struct store *store) {
    uint64_t rows = 0;
    for (size_t lane = 0; lane < store->lane_count; lane++) {
        struct span span = cache_unwritten(store, lane);
        rows += span.end - span.oldest;
    }
    return rows;
}

static uint64_t bytes_with_log(const struct store *store, uint64_t rows) {
    return rows ? rows * cached_row_bytes(store) + unwritten_in_log(store) : 0;
}

uint64_t cache_unwritten_bytes(const struct store *store) {
    return bytes_with_log(store, unwritten_rows(store));
}

/* A small index can be used up before the room is, so its blocks count for their share of that. */
void cache_charge_block(const struct store *store, const struct pool *pool) {
    uint64_t bytes = pool == &store->log_pool     ? store->log_block_bytes
                     : pool == &store->cache_pool ? pool->unit_rows * cached_row_bytes(store)
                                                  : store->unwritten_bytes / pool->count;
    count_up(&store->control[UNWRITTEN_CREDIT], -bytes);
}

/* Counts the unwritten bytes, and renews the writers' credit. The credit only saves them from
 * counting at every add, so an error in it, as from a death or a race, is corrected here. With no
 * owner there is no flusher to wait for, and no monitor to keep memory ready for. */
enum outcome cache_count_and_admit(const struct store *store) {
    uint64_t room = store->unwritten_bytes, rows = unwritten_rows(store);
    uint64_t bytes = bytes_with_log(store, rows);
    if (bytes > room / WAKING_DIVISOR || rows > store->lane_rows / WAKING_DIVISOR) {
        signal_notify(&store->control[FLUSH_SIGNAL]);
    }
    if (bytes >= room && cache_has_owner(store)) {
        return DISK_BEHIND;
    }
    uint64_t credit = room / CREDIT_DIVISOR + 1;
    CRASH_POINT("cache.counted");
    store_relaxed(&store->control[UNWRITTEN_CREDIT],
                  bytes < room ? MIN(credit, room - bytes) : credit);
    return DONE;
}
