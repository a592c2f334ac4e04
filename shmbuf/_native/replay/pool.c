#include "pool.h"

#include "../futex.h"

#define TICKET_MASK ((UINT64_C(1) << LOCK_TICKET_BITS) - 1)
/* Only another writer's progress spoils a whole lap, so this many offers in vain mean damage. */
#define MOST_OFFERS 1000000

static bool is_free(const struct pool *pool, uint64_t lock) {
    return !(lock & TICKET_MASK) || !byte_is_locked(pool->probe_descriptor, lock & TICKET_MASK);
}

static bool try_lock(struct unit *unit, uint64_t seen, uint64_t lock) {
    return atomic_compare_exchange_strong_explicit(&unit->lock, &seen, lock,
                                                   memory_order_acq_rel, /* [unit] */
                                                   memory_order_relaxed);
}

/* Raises the owner's floor past the rows that its unit serves. */
static void evict(const struct pool *pool, struct owner owner) {
    struct lane *lane = &pool->lanes[owner.lane];
    uint64_t floor = (owner.position / pool->unit_rows + 1) * pool->unit_rows;
    if (!pool->serves_uncommitted) {
        floor = MIN(floor, load_relaxed(&lane->committed.position));
    }
    if (lane_raise_floor(lane, floor) && pool->serves_uncommitted) {
        store_relaxed(&lane->finals_floor, floor);
    }
}

uint64_t pool_age(const struct pool *pool, size_t index) {
    uint64_t lap = load_relaxed(&pool_unit(pool, index)->lock) >> LOCK_TICKET_BITS;
    return (lap - 1) * pool->count + index;
}

bool pool_take(const struct pool *pool, uint64_t ticket, struct owner owner, size_t *index) {
    for (size_t offers = 0; offers < MOST_OFFERS; offers++) {
        uint64_t turn = count_up(pool->cursor, 1);
        uint64_t lap = (turn / pool->count + 1) << LOCK_TICKET_BITS;
        struct unit *unit = pool_unit(pool, *index = turn % pool->count);
        struct owner last;
        CRASH_POINT("pool.offered");
        /* Read before the lap, which then shows that it is not a later taker. */
        bool owned = pool_owner(pool, *index, &last);
        uint64_t seen = load_acquire(&unit->lock); /* [unit] */
        if ((int64_t)(lap - (seen & ~TICKET_MASK)) <= 0) {
            continue; /* this writer was stopped for a lap, and the unit is young again */
        }
        if (!is_free(pool, seen)) {
            if (owned) {
                evict(pool, last); /* a stopped writer's rows age out too */
            }
            continue;
        }
        if (!try_lock(unit, seen, lap | ticket)) {
            continue;
        }
        CRASH_POINT("pool.locked");
        if (pool_owner(pool, *index, &last)) {
            evict(pool, last);
        }
        CRASH_POINT("pool.evicted");
        fence_release(); /* [claim] */
        store_release(&unit->owner,
                      OWNER_PRESENT | owner.position << OWNER_LANE_BITS | owner.lane); /* [owner] */
        CRASH_POINT("pool.owned");
        return true;
    }
    return false;
}

/* The order matters. Once the holder is known to be gone, the owner changes only with the lap,
 * which fails the swap. And a lock on a stranger's unit would make its owner think that it was
 * taken. */
bool pool_resume(const struct pool *pool, uint64_t ticket, size_t index, size_t lane,
                 uint64_t least, uint64_t most) {
    struct unit *unit = pool_unit(pool, index);
    uint64_t seen = load_acquire(&unit->lock); /* [unit] */
    struct owner owner;
    if (!is_free(pool, seen) || !pool_owner(pool, index, &owner) || owner.lane != lane ||
        owner.position < least || owner.position > most) {
        return false;
    }
    CRASH_POINT("pool.recognized");
    return try_lock(unit, seen, (seen & ~TICKET_MASK) | ticket);
}
