#include "log.h"

#include "../futex.h"
#include "unwritten.h"

#include <time.h>

/* Retry limit. Only other writers cause retries, so reaching it means that the log is corrupt. */
#define MOST_ATTEMPTS 100000
#define ATTEMPTS_BEFORE_WAITING 4
#define NEVER (~(unsigned __int128)0) /* the age of a block that must stay */
/* Enough for the monitor's next look, and less than a call may overrun its timeout. */
#define LONGEST_WAIT_FOR_ROOM_NS (LONGEST_SLEEP_NS * 3 / 2)

static bool is_unused(const struct storage *storage, size_t block) {
    struct owner last;
    if (!pool_owner(&storage->log_pool, block, &last)) {
        return pool_has_memory(&storage->log_pool, block);
    }
    return last.position < pool_oldest_needed(&storage->log_pool, last.lane);
}

bool log_lock_unused(const struct storage *storage, uint64_t ticket, size_t *block) {
    const struct pool *pool = &storage->log_pool;
    for (; (*block = pool_next_reserved(pool, *block)) < pool->count; ++*block) {
        if (is_unused(storage, *block) && pool_try_lock(pool, ticket, *block)) {
            if (is_unused(storage, *block)) { /* its lane may have appended to it meanwhile */
                pool_evict(pool, *block);
                return true;
            }
            pool_unlock(pool, *block);
        }
    }
    return false;
}

static bool lock_grown(const struct storage *storage, const struct taker *taker, size_t *block) {
    const struct pool *pool = &storage->log_pool;
    for (*block = 0; pool_is_open(pool, *block); ++*block) {
        if (load_relaxed(&pool->reserved[*block / 64]) == UINT64_MAX) {
            *block |= 63;
        }
        if (pool_is_reserved(pool, *block) || !pool_try_lock(pool, taker->ticket, *block)) {
            continue;
        }
        bool bare = !pool_has_memory(pool, *block);
        if (bare && taker->grow(taker, pool, *block)) {
            return true;
        }
        pool_unlock(pool, *block);
        if (bare) {
            break;
        }
    }
    return false;
}

/* The age of the newest row that depends on the block: that of its own block, in the order of the
 * rows' pool, and then its place there. */
static unsigned __int128 age_of(const struct storage *storage, size_t block) {
    struct owner last;
    if (!pool_owner(&storage->log_pool, block, &last)) {
        return 0;
    }
    if (storage->cached && last.position >= lane_evictable_end(&storage->lanes[last.lane])) {
        return NEVER;
    }
    if (last.position >= load_relaxed(&storage->lanes[last.lane].committed.position)) {
        return (unsigned __int128)(UINT64_MAX - 1) << 64 | last.position;
    }
    if (last.position < pool_oldest_needed(&storage->log_pool, last.lane)) {
        return 0;
    }
    const struct pool *rows = storage->row_pool;
    struct row row = locate_in(rows, last.lane, last.position);
    return (unsigned __int128)pool_age(rows, unit_number(rows, row.cell)) << 64 | row.offset;
}

bool log_lock_oldest(struct storage *storage, uint64_t ticket, size_t *block) {
    const struct pool *pool = &storage->log_pool;
    unsigned __int128 oldest = NEVER, age;
    for (size_t index = 0; (index = pool_next_reserved(pool, index)) < pool->count; index++) {
        if (pool_has_memory(pool, index) && (age = age_of(storage, index)) < oldest &&
            pool_is_free(pool, index)) {
            oldest = age;
            *block = index;
        }
    }
    if (oldest == NEVER || !pool_try_lock(pool, ticket, *block)) {
        return false;
    }
    if (!pool_has_memory(pool, *block) || age_of(storage, *block) > oldest) {
        pool_unlock(pool, *block);
        return false;
    }
    pool_evict(pool, *block);
    return true;
}

/* Blocks fall unused only as rows age out, and in about the order in which they were taken. */
static bool find_unused(struct storage *storage, struct grower *grower, size_t *block) {
    uint64_t floors = 1;
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        floors += pool_oldest_needed(&storage->log_pool, lane);
    }
    if (floors == grower->floors_searched) {
        return false;
    }
    *block = MIN(load_relaxed(&storage->control[NEXT_LOG_BLOCK]), storage->log_pool.count);
    if (log_lock_unused(storage, grower->taker.ticket, block) ||
        (*block = 0, log_lock_unused(storage, grower->taker.ticket, block))) {
        return true;
    }
    grower->floors_searched = floors;
    return false;
}

bool ask_for_room(struct grower *grower, uint64_t bytes) {
    word *control = grower->storage->control, *wanted = &control[ROOM_WANTED];
    if (!load_relaxed(&control[HARD_CEILING]) || !cache_has_owner(grower->storage)) {
        return true; /* there is no monitor */
    }
    if (!grower->has_asked || !load_relaxed(wanted)) {
        count_up(wanted, bytes + ROUNDING_BYTES);
    }
    uint64_t deadline = grower->is_patient ? UINT64_MAX : clock_ns() + LONGEST_WAIT_FOR_ROOM_NS;
    while ((grower->has_asked = load_relaxed(wanted)) && clock_ns() < deadline) {
        nanosleep(&(struct timespec){.tv_nsec = 500000}, NULL);
    }
    return !grower->has_asked;
}

/* If the flusher has rows to write, the writer waits for it. Otherwise the log holds only newest
 * steps and unfinished pieces, which cannot be written yet, so it has to grow. */
static bool grow_or_await_flusher(struct storage *storage, struct grower *grower, size_t *block) {
    grower->insists = !cache_unwritten_bytes(storage);
    bool grown = grower->insists && lock_grown(storage, &grower->taker, block);
    grower->insists = false;
    grower->floors_searched = 0;
    grower->failure = grown ? DONE : DISK_BEHIND;
    return grown;
}

static bool lock_another(struct storage *storage, struct grower *grower, size_t *block) {
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        bool found =
            find_unused(storage, grower, block) || lock_grown(storage, &grower->taker, block);
        if (!found && !storage->elastic) {
            if (attempt) {
                grower->failure = NO_ROOM;
                return false;
            }
            grower->floors_searched = 0;
            if (!ask_for_room(grower, storage->log_block_bytes)) {
                grower->failure = DISK_BEHIND;
                return false;
            }
        } else if (!found && (found = log_lock_oldest(storage, grower->taker.ticket, block))) {
            count_up(&storage->control[LOG_SHORTAGE], storage->log_block_bytes);
        } else if (!found && storage->cached && attempt == ATTEMPTS_BEFORE_WAITING &&
                   !(found = grow_or_await_flusher(storage, grower, block))) {
            return false;
        }
        if (found) {
            if (storage->cached) {
                cache_charge_block(storage, &storage->log_pool);
            }
            store_relaxed(&storage->control[NEXT_LOG_BLOCK], *block + 1);
            return true;
        }
    }
    return false;
}

static uint64_t used_in(const struct storage *storage, size_t block) {
    uint64_t used = load_relaxed(&storage->log_blocks[block].used);
    return MIN(used, storage->log_block_bytes) / LOG_ALIGNMENT * LOG_ALIGNMENT;
}

bool log_open(struct storage *storage, struct grower *grower, struct row row, size_t size,
              struct log_place *place) {
    const struct pool *pool = &storage->log_pool;
    word *current = &storage->lanes[row.lane].log_block;
    size_t block = MIN(load_relaxed(current), pool->count - 1);
    struct owner last = {row.lane, row.position};
    uint64_t first = row.position;
    bool resumed = pool_resume(pool, grower->taker.ticket, block, row.lane, 0, UINT64_MAX);
    if (resumed && (place->used = used_in(storage, block)) + size <= storage->log_block_bytes) {
        pool_owner(pool, block, &last);
        first = MIN(first, load_relaxed(&storage->log_blocks[block].first));
    } else {
        if (resumed) {
            pool_unlock(pool, block);
        }
        if (!lock_another(storage, grower, &block)) {
            return false;
        }
        store_relaxed(&storage->log_blocks[block].used, place->used = 0);
    }
    store_relaxed(&storage->log_blocks[block].first, first);
    pool_name_owner(pool, block, (struct owner){row.lane, MAX(last.position, row.position)});
    store_relaxed(current, block);
    uint64_t lap = load_relaxed(&pool_unit(pool, block)->lock) >> LOCK_TICKET_BITS;
    place->block = block;
    place->tenancy = lap * pool->count + block + 1;
    return true;
}

/* No reader has seen those rows, so no floor need rise. Nobody else locks such a block for long. */
void log_free_uncommitted(const struct storage *storage, uint64_t ticket, size_t lane) {
    const struct pool *pool = &storage->log_pool;
    uint64_t committed = load_relaxed(&storage->lanes[lane].committed.position);
    if (!storage->cached || load_relaxed(&storage->lanes[lane].named_end) <= committed) {
        return;
    }
    for (size_t block = 0; (block = pool_next_reserved(pool, block)) < pool->count; block++) {
        if (load_relaxed(&storage->log_blocks[block].first) >= committed &&
            pool_resume(pool, ticket, block, lane, committed, UINT64_MAX)) {
            store_release(&pool_unit(pool, block)->owner, OWNER_RESERVED); /* [owner] */
            CRASH_POINT("log.freed");
            pool_unlock(pool, block);
        }
    }
}

uint64_t log_append(struct storage *storage, struct log_place *place, size_t size) {
    uint64_t offset = log_end(storage, place);
    place->used += (size + LOG_ALIGNMENT - 1) / LOG_ALIGNMENT * LOG_ALIGNMENT;
    store_relaxed(&storage->log_blocks[place->block].used, place->used);
    return offset;
}
