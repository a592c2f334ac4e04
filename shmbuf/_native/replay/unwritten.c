#include "unwritten.h"

#include "../futex.h"

#define OWNER_BYTE TICKET_LIMIT

/* Of the room for unwritten rows: what writers may take between two counts, and what wakes the
 * flusher, so that writing overlaps adding. */
#define CREDIT_DIVISOR 8
#define WAKING_DIVISOR 4

bool cache_has_owner(const struct storage *storage) {
    return byte_is_locked(storage->block_pool.probe_descriptor, OWNER_BYTE);
}

/* A step's pending values are withdrawn only after its finals are whole. */
struct span cache_unwritten(const struct storage *storage, size_t index) {
    struct lane *lane = &storage->lanes[index];
    uint64_t end = load_acquire(&lane->committed.position); /* [commit] */
    end -= pending_of(storage, index, end) ? MIN(end, storage->envs) : 0;
    return (struct span){MIN(lane_evictable_end(lane), end), end};
}

static uint64_t unwritten_in_log(const struct storage *storage) {
    const struct pool *pool = &storage->log_pool;
    uint64_t bytes = 0;
    for (size_t block = 0; (block = pool_next_reserved(pool, block)) < pool->count; block++) {
        struct owner last;
        if (pool_owner(pool, block, &last) &&
            last.position >= lane_evictable_end(&storage->lanes[last.lane]) &&
            last.position < cache_unwritten(storage, last.lane).end) {
            bytes += storage->log_block_bytes;
        }
    }
    return bytes;
}

static uint64_t unwritten_rows(const struct storage *storage) {
    uint64_t rows = 0;
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        struct span span = cache_unwritten(storage, lane);
        rows += span.end - span.oldest;
    }
    return rows;
}

static uint64_t bytes_with_log(const struct storage *storage, uint64_t rows) {
    return rows ? rows * cached_row_bytes(storage) + unwritten_in_log(storage) : 0;
}

uint64_t cache_unwritten_bytes(const struct storage *storage) {
    return bytes_with_log(storage, unwritten_rows(storage));
}

/* A small index can be used up before the room is, so its blocks count for their share of that. */
void cache_charge_block(const struct storage *storage, const struct pool *pool) {
    uint64_t bytes = pool == &storage->log_pool     ? storage->log_block_bytes
                     : pool == &storage->cache_pool ? pool->unit_rows * cached_row_bytes(storage)
                                                    : storage->unwritten_bytes / pool->count;
    count_up(&storage->control[UNWRITTEN_CREDIT], -bytes);
}

/* Counts the unwritten bytes, and renews the writers' credit. The credit only saves them from
 * counting at every add, so an error in it, as from a death or a race, is corrected here. With no
 * owner there is no flusher to wait for, and no monitor to keep memory ready for. */
enum outcome cache_count_and_admit(const struct storage *storage) {
    uint64_t room = storage->unwritten_bytes, rows = unwritten_rows(storage);
    uint64_t bytes = bytes_with_log(storage, rows);
    if (bytes > room / WAKING_DIVISOR || rows > storage->lane_rows / WAKING_DIVISOR) {
        signal_notify(&storage->control[FLUSH_SIGNAL]);
    }
    if (bytes >= room && cache_has_owner(storage)) {
        return DISK_BEHIND;
    }
    uint64_t credit = room / CREDIT_DIVISOR + 1;
    CRASH_POINT("cache.counted");
    store_relaxed(&storage->control[UNWRITTEN_CREDIT],
                  bytes < room ? MIN(credit, room - bytes) : credit);
    return DONE;
}
