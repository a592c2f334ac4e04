/* A pool of units of memory, which are blocks of rows or of the log, that the lanes' writers take
 * oldest first.
 *
 * A cursor goes round the units, so the one that it comes to is the oldest. To take it, a writer
 * locks it, raises its last owner's floor past the rows that depend on it, removes that owner's
 * name, and only then writes to it and names itself the owner. Readers copy and then check the
 * floor, as in lane.h.
 *
 * A unit is locked only while an add writes to it, so an idle writer pins nothing. A live holder's
 * unit is passed over, since a stopped writer would later write into it, and a dead holder's is
 * taken. Every step can be repeated by whoever comes next, so no death loses a unit. Each writer
 * holds one unit at most, so a pool with a unit for each always has one to give.
 *
 * In a pool that can grow, a unit may have no memory. Its owner's word is then 0, and whoever holds
 * its lock may reserve or punch it.
 *
 * With a store, a unit with unwritten rows is never taken. A taker looks at its rows before it
 * locks it, and the lock's word shows whether any came in between. pool.pml, finals.pml,
 * elastic.pml and cache.pml in tests/model check all this. */
#pragma once

#include "tables.h"

/* A lock's word is the lap in which the unit was last taken, above its holder's ticket. A writer
 * leaves a stamp in place of its ticket: TICKET_LIMIT and the low bits of its lane's end. */
#define LOCK_TICKET_BITS 31
/* An owner's word is OWNER_PRESENT, a position, and a lane in the low bits. */
#define OWNER_PRESENT (UINT64_C(1) << 63)
#define OWNER_RESERVED 1 /* it has memory, and no owner */

struct unit {
    word lock, owner;
};

/* The last two are for a buffer with a store. Its log is part of the cache. See cache.h. */
enum pool_kind { POOL_PLAIN, POOL_INDEX, POOL_CACHE };

struct pool {
    word *cursor; /* counts the turns so far; NULL if units are not taken in turn */
    char *units;
    size_t count, stride;
    /* A unit holds data for the rows from its owner's position up to the next multiple of this. */
    uint64_t unit_rows;
    uint64_t unit_reciprocal; /* UINT64_MAX / unit_rows */
    enum pool_kind kind;
    size_t tail_rows; /* the newest rows of a lane that an index may evict unwritten */
    /* Whether it also serves rows that are not committed yet, once its lock is given up. */
    bool serves_uncommitted;
    /* Otherwise it serves rows only while its owner's table leads to it. */
    struct tables tables;
    struct lane *lanes;
    size_t lane_count, lane_rows;
    int probe_descriptor; /* tells whether a ticket's holder lives */
    /* A bit for each unit, which is set from before it is reserved until it is retired. */
    word *reserved;
    size_t least_count; /* the units that always have memory */
    struct open_units open;
};

/* Whoever takes a unit. */
struct taker {
    uint64_t ticket;
    /* Reserves a locked unit's memory, if there is room. NULL for one that never grows a pool. */
    bool (*grow)(const struct taker *taker, const struct pool *pool, size_t index);
};

struct owner {
    size_t lane;
    uint64_t position;
};

static inline struct unit *pool_unit(const struct pool *pool, size_t index) {
    return (struct unit *)(pool->units + index * pool->stride);
}

static inline bool pool_is_open(const struct pool *pool, size_t index) {
    return index < pool->open.least || index < open_count(&pool->open);
}

/* How many units are open beyond the last that ever had memory. Each writer may be growing one, and
 * be offered another. As `_open_blocks` in format/geometry.py. */
static inline size_t pool_open_ahead(const struct pool *pool) {
    return 2 * pool->lane_count + 2;
}

/* 0 if the unit has no memory. */
static inline uint64_t pool_owner_word(const struct pool *pool, size_t index) {
    if (!pool_is_open(pool, index)) {
        return 0;
    }
    return load_acquire(&pool_unit(pool, index)->owner); /* [owner] */
}

/* A division by unit_rows. The estimate is at most 1 short. */
static inline uint64_t unit_number(const struct pool *pool, uint64_t position) {
    uint64_t estimate = (uint64_t)((unsigned __int128)position * pool->unit_reciprocal >> 64);
    return estimate + (position - estimate * pool->unit_rows >= pool->unit_rows);
}

/* The floor that guards the pool's memory. */
static inline word *pool_floor(const struct pool *pool, size_t lane) {
    return pool->kind == POOL_CACHE ? &pool->lanes[lane].cache_floor : &pool->lanes[lane].floor;
}

/* The lane's first row that readers or the flusher may still need from the pool's memory. */
static inline uint64_t pool_oldest_needed(const struct pool *pool, size_t index) {
    struct lane *lane = &pool->lanes[index];
    uint64_t held = lane_oldest_held(lane, pool->lane_rows);
    return pool->kind == POOL_CACHE
               ? MAX(lane_oldest_cached(lane), MIN(held, lane_evictable_end(lane)))
               : held;
}

/* False if the unit has no owner. */
static inline bool pool_owner(const struct pool *pool, size_t index, struct owner *owner) {
    uint64_t named = pool_owner_word(pool, index);
    *owner = (struct owner){named & ((1 << OWNER_LANE_BITS) - 1),
                            (named & ~OWNER_PRESENT) >> OWNER_LANE_BITS};
    return named & OWNER_PRESENT && owner->lane < pool->lane_count;
}

/* How many units were offered before this one was last taken. */
uint64_t pool_age(const struct pool *pool, size_t index);

static inline bool pool_has_memory(const struct pool *pool, size_t index) {
    return pool->least_count == pool->count || pool_owner_word(pool, index);
}

static inline bool pool_is_reserved(const struct pool *pool, size_t index) {
    return load_relaxed(&pool->reserved[index / 64]) >> index % 64 & 1;
}

/* The first unit from `index` on whose bit is set, or `count`. */
size_t pool_next_reserved(const struct pool *pool, size_t index);

/* Locks the oldest unit, and evicts its rows. CORRUPT if the pool is damaged. If its rows are
 * unwritten, an index gives DISK_BEHIND, since it must evict in the order of plain storage. A cache
 * passes over them, and gives DISK_BEHIND if it finds nothing else. */
enum outcome pool_vacate_oldest(const struct pool *pool, const struct taker *taker, size_t *index);

/* The same for the unit of an earlier turn, if nobody took it then, or its taker died before it had
 * set `used_turn` beyond that turn. */
bool pool_finish_turn(const struct pool *pool, uint64_t ticket, uint64_t turn,
                      const word *used_turn);

/* Whether no live peer holds its lock. */
bool pool_is_free(const struct pool *pool, size_t index);

/* Locks a unit out of turn, unless a live peer has it. */
bool pool_try_lock(const struct pool *pool, uint64_t ticket, size_t index);
/* The same, only if it has no memory. */
bool pool_lock_bare(const struct pool *pool, uint64_t ticket, size_t index);

/* These two are for the lock's holder, in this order. */
void pool_evict(const struct pool *pool, size_t index);
void pool_name_owner(const struct pool *pool, size_t index, struct owner owner);

/* For a lane's new writer, in a pool that serves uncommitted rows. A dead writer's units may name
 * positions that it never committed. The new writer's rows get those positions, and must not be
 * evicted when those units are reused. */
void pool_take_back(const struct pool *pool, size_t lane);

/* Locks the unit again if the lane still owns it, from a position in [least, most]. */
bool pool_resume(const struct pool *pool, uint64_t ticket, size_t index, size_t lane,
                 uint64_t least, uint64_t most);

static inline void pool_unlock_leaving(const struct pool *pool, size_t index, uint64_t left) {
    word *lock = &pool_unit(pool, index)->lock;
    uint64_t lap = load_relaxed(lock) >> LOCK_TICKET_BITS << LOCK_TICKET_BITS;
    store_release(lock, lap | left); /* [unit] */
}

static inline void pool_unlock(const struct pool *pool, size_t index) {
    pool_unlock_leaving(pool, index, 0);
}

/* For a writer, whose lane now ends at `end`. */
static inline void pool_unlock_stamped(const struct pool *pool, size_t index, uint64_t end) {
    pool_unlock_leaving(pool, index, TICKET_LIMIT | end % TICKET_LIMIT);
}
