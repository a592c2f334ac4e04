#include "log.h"

/* Only other writers' progress spoils an attempt, so this many in a row mean damage. */
#define MOST_ATTEMPTS 100000

static bool is_unused(const struct store *store, size_t block) {
    struct owner last;
    if (!pool_owner(&store->final_pool, block, &last)) {
        return pool_has_memory(&store->final_pool, block);
    }
    return !row_is_intact(store, last.lane, last.position);
}

bool log_lock_unused(const struct store *store, uint64_t ticket, size_t *block) {
    const struct pool *pool = &store->final_pool;
    for (; (*block = pool_next_wanted(pool, *block)) < pool->count; ++*block) {
        if (is_unused(store, *block) && pool_try_lock(pool, ticket, *block)) {
            if (is_unused(store, *block)) { /* its lane may have appended to it meanwhile */
                pool_evict(pool, *block);
                return true;
            }
            pool_unlock(pool, *block);
        }
    }
    return false;
}

static bool lock_grown(const struct store *store, const struct taker *taker, size_t *block) {
    const struct pool *pool = &store->final_pool;
    for (*block = 0; *block < pool->count; ++*block) {
        if (pool_is_wanted(pool, *block) || !pool_try_lock(pool, taker->ticket, *block)) {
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

/* The age of the newest row that depends on the block, in the order of the rows' own pool. */
static uint64_t age_of(const struct store *store, size_t block) {
    struct owner last;
    if (!pool_owner(&store->final_pool, block, &last) ||
        last.position >= load_relaxed(&store->lanes[last.lane].committed.position)) {
        return UINT64_MAX - 1;
    }
    struct row row = locate(store, last.lane, last.position);
    return pool_age(&store->block_pool, block_of(store, row));
}

static bool lock_oldest(struct store *store, uint64_t ticket, size_t *block) {
    const struct pool *pool = &store->final_pool;
    uint64_t oldest = UINT64_MAX, age;
    for (size_t index = 0; (index = pool_next_wanted(pool, index)) < pool->count; index++) {
        if (pool_has_memory(pool, index) && (age = age_of(store, index)) < oldest &&
            pool_is_free(pool, index)) {
            oldest = age;
            *block = index;
        }
    }
    if (oldest == UINT64_MAX || !pool_try_lock(pool, ticket, *block)) {
        return false;
    }
    if (!pool_has_memory(pool, *block) || age_of(store, *block) > oldest) {
        pool_unlock(pool, *block);
        return false;
    }
    pool_evict(pool, *block);
    count_up(&store->control[LOG_SHORTAGE], store->log_block_bytes);
    return true;
}

/* Blocks fall unused in about the order in which they were taken, so the search goes on from the
 * last one. */
static bool lock_another(struct store *store, const struct taker *taker, size_t *block) {
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        *block = MIN(load_relaxed(&store->control[NEXT_FINAL]), store->final_pool.count);
        if (log_lock_unused(store, taker->ticket, block) ||
            (*block = 0, log_lock_unused(store, taker->ticket, block)) ||
            lock_grown(store, taker, block) || lock_oldest(store, taker->ticket, block)) {
            store_relaxed(&store->control[NEXT_FINAL], *block + 1);
            return true;
        }
    }
    return false;
}

bool log_take(struct store *store, const struct taker *taker, struct row row, size_t size,
              uint64_t *offset) {
    const struct pool *pool = &store->final_pool;
    word *current = &store->lanes[row.lane].next_final;
    size_t block = MIN(load_relaxed(current), pool->count - 1);
    struct owner last = {row.lane, row.position};
    uint64_t used = store->log_block_bytes;
    size = (size + LOG_ALIGNMENT - 1) / LOG_ALIGNMENT * LOG_ALIGNMENT;
    if (pool_resume(pool, taker->ticket, block, row.lane, 0, UINT64_MAX)) {
        used = load_relaxed(&store->log_blocks[block].used) / LOG_ALIGNMENT * LOG_ALIGNMENT;
        if (used <= store->log_block_bytes - size) {
            pool_owner(pool, block, &last);
        } else {
            pool_unlock(pool, block);
        }
    }
    if (used > store->log_block_bytes - size) {
        if (!lock_another(store, taker, &block)) {
            return false;
        }
        used = 0;
    }
    store_relaxed(&store->log_blocks[block].used, used + size);
    pool_name_owner(pool, block, (struct owner){row.lane, MAX(last.position, row.position)});
    store_relaxed(current, block);
    *offset = block * store->log_block_bytes + used;
    return true;
}
