#include "pool.h"

#include "../futex.h"

#define TICKET_MASK ((UINT64_C(1) << LOCK_TICKET_BITS) - 1)
/* Retry limit. Only other writers cause retries, so reaching it means that the pool is corrupt. */
#define MOST_OFFERS 1000000

static bool has_holder(uint64_t lock) {
    return (lock & TICKET_MASK) - 1 < TICKET_LIMIT - 1;
}

static bool is_free(const struct pool *pool, uint64_t lock) {
    return !has_holder(lock) || !byte_is_locked(pool->probe_descriptor, lock & TICKET_MASK);
}

static bool try_lock(struct unit *unit, uint64_t seen, uint64_t lock) {
    return atomic_compare_exchange_strong_explicit(&unit->lock, &seen, lock,
                                                   memory_order_acq_rel, /* [unit] */
                                                   memory_order_relaxed);
}

static uint64_t owner_word(struct owner owner) {
    return OWNER_PRESENT | owner.position << OWNER_LANE_BITS | owner.lane;
}

/* The position after the block's rows, or 0. A block that its owner's table does not lead to has
 * none. Its owner died before it had written any, or has given them up. Other rows may have those
 * positions by now, in another block. */
static uint64_t end_of_block(const struct pool *pool, size_t index, struct owner owner) {
    uint64_t number = owner.position / pool->unit_rows;
    uint64_t committed = load_acquire(&pool->lanes[owner.lane].committed.position); /* [commit] */
    const uint32_t *entry = table_entry(&pool->tables, owner.lane, number);
    return __atomic_load_n(entry, __ATOMIC_ACQUIRE) == index /* [table] */
               ? MIN((number + 1) * pool->unit_rows, committed)
               : 0;
}

static bool may_evict_below(const struct pool *pool, size_t index, uint64_t end) {
    if (pool->kind == POOL_PLAIN) {
        return true;
    }
    struct lane *lane = &pool->lanes[index];
    uint64_t evictable = lane_evictable_end(lane);
    return end <= evictable ||
           load_relaxed(&lane->committed.position) <= evictable + pool->tail_rows;
}

/* Call it after the lock's word was read and found free. The answer holds while that word stays. */
static bool has_unwritten_rows(const struct pool *pool, size_t index) {
    struct owner owner;
    return pool->kind != POOL_PLAIN && pool_owner(pool, index, &owner) &&
           !may_evict_below(pool, owner.lane, end_of_block(pool, index, owner));
}

/* The owner is read again after the floor, so the raise cannot come after `pool_take_back`. */
static bool evict_log_block(const struct pool *pool, size_t index, struct owner owner) {
    struct lane *lane = &pool->lanes[owner.lane];
    uint64_t floor = (owner.position / pool->unit_rows + 1) * pool->unit_rows;
    uint64_t seen = lane_floor_word(pool_floor(pool, owner.lane));
    if (load_acquire(&pool_unit(pool, index)->owner) != owner_word(owner)) { /* [owner] */
        return false;
    }
    CRASH_POINT("pool.evicting");
    bool held = pool->kind == POOL_PLAIN && lane_oldest_held(lane, pool->lane_rows) < floor;
    if (!lane_try_raise_floor(pool_floor(pool, owner.lane), seen, floor)) {
        return false;
    }
    if (held) {
        store_relaxed(&lane->early_floor, floor);
    }
    return true;
}

/* For the lock's holder. Raises the owner's floor past the rows that its unit serves. False if the
 * owner or the floor changed meanwhile. */
static bool evict(const struct pool *pool, size_t index, struct owner owner) {
    if (pool->serves_uncommitted) {
        return evict_log_block(pool, index, owner);
    }
    lane_raise_floor(pool_floor(pool, owner.lane), end_of_block(pool, index, owner));
    return true;
}

uint64_t pool_age(const struct pool *pool, size_t index) {
    uint64_t lap = load_relaxed(&pool_unit(pool, index)->lock) >> LOCK_TICKET_BITS;
    return (lap - 1) * pool->count + index;
}

size_t pool_next_reserved(const struct pool *pool, size_t index) {
    for (size_t open = open_count(&pool->open); index < open; index = (index / 64 + 1) * 64) {
        uint64_t bits = load_relaxed(&pool->reserved[index / 64]) >> index % 64;
        if (bits) {
            index += (size_t)__builtin_ctzll(bits);
            return pool_is_open(pool, index) ? index : pool->count;
        }
    }
    return pool->count;
}

/* Moves the cursor past the units without memory that follow that turn's. They come round again
 * in the next lap: a unit that grew anywhere else would be out of its place in the order of age. */
static void skip_hole(const struct pool *pool, uint64_t turn) {
    size_t index = turn % pool->count, next = pool_next_reserved(pool, index + 1);
    uint64_t goal = turn - index + next;
    uint64_t seen = load_relaxed(pool->cursor);
    while (seen < goal &&
           !atomic_compare_exchange_weak_explicit(pool->cursor, &seen, goal, memory_order_relaxed,
                                                  memory_order_relaxed)) {
    }
}

static uint64_t lap_of(const struct pool *pool, uint64_t turn) {
    return (turn / pool->count + 1) << LOCK_TICKET_BITS;
}

/* For a block that a live writer has locked. It cannot be reused, but its rows must still age out,
 * as that writer may be stopped. */
static void evict_held_block(const struct pool *pool, size_t index, struct owner owner) {
    uint64_t end = end_of_block(pool, index, owner);
    if (may_evict_below(pool, owner.lane, end)) {
        lane_raise_floor(pool_floor(pool, owner.lane), end);
    }
}

/* Takes the cursor's next turn. An index's cursor does not pass a unit with unwritten rows, and the
 * result is then false. */
static bool take_turn(const struct pool *pool, uint64_t *turn) {
    if (pool->kind != POOL_INDEX) {
        *turn = count_up(pool->cursor, 1);
        return true;
    }
    *turn = load_relaxed(pool->cursor);
    do {
        size_t index = *turn % pool->count;
        if (has_unwritten_rows(pool, index) && pool_is_free(pool, index) &&
            load_relaxed(pool->cursor) == *turn) {
            return false;
        }
    } while (!atomic_compare_exchange_weak_explicit(pool->cursor, turn, *turn + 1,
                                                    memory_order_relaxed, memory_order_relaxed));
    return true;
}

enum outcome pool_vacate_oldest(const struct pool *pool, const struct taker *taker, size_t *index) {
    uint64_t turn, last_turn = UINT64_MAX;
    for (size_t offers = 0; offers < MOST_OFFERS; offers++) {
        if (!take_turn(pool, &turn) || turn > last_turn) {
            return DISK_BEHIND;
        }
        uint64_t lap = lap_of(pool, turn);
        struct unit *unit = pool_unit(pool, *index = turn % pool->count);
        struct owner last;
        CRASH_POINT("pool.offered");
        if (!pool_is_open(pool, *index)) {
            skip_hole(pool, turn);
            continue;
        }
        /* Read before the lap, which then shows that it is not a later taker. */
        bool owned = pool_owner(pool, *index, &last);
        uint64_t seen = load_acquire(&unit->lock); /* [unit] */
        if ((int64_t)(lap - (seen & ~TICKET_MASK)) <= 0) {
            continue; /* this writer was stopped for a lap, and the unit is young again */
        }
        if (!is_free(pool, seen)) {
            if (owned) {
                evict_held_block(pool, *index, last);
            } else if (!pool_is_reserved(pool, *index)) {
                skip_hole(pool, turn); /* which is being swept */
            }
            continue;
        }
        if (has_unwritten_rows(pool, *index)) {
            last_turn = MIN(last_turn, turn + pool->count);
            offers = 0;
            continue;
        }
        CRASH_POINT("pool.found_written");
        if (!try_lock(unit, seen, lap | taker->ticket)) {
            continue;
        }
        CRASH_POINT("pool.locked");
        if (pool_has_memory(pool, *index) || (taker->grow && taker->grow(taker, pool, *index))) {
            pool_evict(pool, *index);
            return DONE;
        }
        pool_unlock(pool, *index);
        skip_hole(pool, turn);
    }
    return CORRUPT;
}

/* Within one lap, a unit is taken again only from a dead holder. That holder's ticket never comes
 * back, so the swap in `pool_resume` fails as it does after a new lap. */
bool pool_finish_turn(const struct pool *pool, uint64_t ticket, uint64_t turn,
                      const word *used_turn) {
    size_t index = turn % pool->count;
    if (!pool_is_open(pool, index)) {
        return false;
    }
    struct unit *unit = pool_unit(pool, index);
    uint64_t lap = lap_of(pool, turn), seen = load_acquire(&unit->lock); /* [unit] */
    int64_t overdue = (int64_t)(lap - (seen & ~TICKET_MASK));
    bool unfinished = overdue > 0 || (overdue == 0 && has_holder(seen));
    if (!unfinished || !is_free(pool, seen) || load_relaxed(used_turn) > turn ||
        !pool_has_memory(pool, index) || has_unwritten_rows(pool, index) ||
        !try_lock(unit, seen, lap | ticket)) {
        return false;
    }
    CRASH_POINT("pool.locked");
    pool_evict(pool, index);
    return true;
}

bool pool_is_free(const struct pool *pool, size_t index) {
    return is_free(pool, load_relaxed(&pool_unit(pool, index)->lock));
}

/* A pool that goes by the cursor keeps the unit's lap, and so its place. In another, the lap only
 * tells `pool_resume` that somebody else has had the unit. */
static bool lock_out_of_turn(const struct pool *pool, uint64_t ticket, size_t index, bool bare) {
    struct unit *unit = pool_unit(pool, index);
    uint64_t seen = load_acquire(&unit->lock); /* [unit] */
    uint64_t lap = (seen & ~TICKET_MASK) + (pool->cursor ? 0 : TICKET_MASK + 1);
    return is_free(pool, seen) && !(bare && pool_has_memory(pool, index)) &&
           try_lock(unit, seen, lap | ticket);
}

bool pool_try_lock(const struct pool *pool, uint64_t ticket, size_t index) {
    return lock_out_of_turn(pool, ticket, index, false);
}

/* As in `pool_resume`, a unit that grows after the test has a new lap, which fails the swap. Even a
 * brief lock on it would make its writer give up all of the lane's rows. */
bool pool_lock_bare(const struct pool *pool, uint64_t ticket, size_t index) {
    return !pool_has_memory(pool, index) && lock_out_of_turn(pool, ticket, index, true);
}

/* Evicts the unit's rows, and removes its owner's name. If the name stayed and the taker died, the
 * old owner would resume the unit, and find in it whatever the taker had written. */
void pool_evict(const struct pool *pool, size_t index) {
    struct owner last;
    while (pool_owner(pool, index, &last) && !evict(pool, index, last)) {
    }
    CRASH_POINT("pool.evicted");
    store_release(&pool_unit(pool, index)->owner, OWNER_RESERVED); /* [owner] */
    CRASH_POINT("pool.disowned");
    fence_release(); /* [claim] */
}

void pool_name_owner(const struct pool *pool, size_t index, struct owner owner) {
    word *named_end = &pool->lanes[owner.lane].named_end;
    if (pool->serves_uncommitted && load_relaxed(named_end) <= owner.position) {
        store_relaxed(named_end, owner.position + 1);
    }
    store_release(&pool_unit(pool, index)->owner, owner_word(owner)); /* [owner] */
    CRASH_POINT("pool.owned");
}

/* A block of the log may serve committed rows as well, so each unit is left to the last of those.
 * The swap fails only where a taker has removed the name, after it raised the floor. */
void pool_take_back(const struct pool *pool, size_t lane_index) {
    struct lane *lane = &pool->lanes[lane_index];
    uint64_t committed = load_relaxed(&lane->committed.position);
    if (load_relaxed(&lane->named_end) <= committed) {
        return;
    }
    uint64_t renamed =
        committed ? owner_word((struct owner){lane_index, committed - 1}) : OWNER_RESERVED;
    for (size_t index = 0; pool_is_open(pool, index); index++) {
        struct owner owner;
        if (pool_owner(pool, index, &owner) && owner.lane == lane_index &&
            owner.position >= committed) {
            uint64_t seen = owner_word(owner);
            atomic_compare_exchange_strong_explicit(&pool_unit(pool, index)->owner, &seen, renamed,
                                                    memory_order_acq_rel,  /* [owner] */
                                                    memory_order_acquire); /* [owner] */
            CRASH_POINT("successor.renamed");
        }
    }
    lane_take_back_floor(pool_floor(pool, lane_index), committed);
    CRASH_POINT("successor.floor_lowered");
    store_relaxed(&lane->early_floor, MIN(load_relaxed(&lane->early_floor), committed));
    store_relaxed(&lane->named_end, committed);
}

/* The order matters. Once the holder is known to be gone, the owner changes only with the lock's
 * word, which fails the swap. And a lock on a stranger's unit would make its owner think that it
 * was taken. */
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
