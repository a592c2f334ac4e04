/* One lane of a buffer with a store, whose steps are single rows: cache.h.
 * The index has CELLS cells, and the cache UNITS blocks of two rows. The monitor takes blocks from
 * the cache, as another lane's writer does. With TAIL the newest row may still get a final, and
 * another lane's writer evicts it from the index. Each row is a segment of its own.
 * pool.pml has the choice of blocks, and elastic.pml their memory. */
#include "crashes.pml"

#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define FREE 0
#define WRITER 1
#define MONITOR 2
#define STAMP 3 /* and above */
#define GARBAGE 255
#define UNIT_OF(position) ((position) / 2 % UNITS)
#define SLOT_OF(position) ((position) % (2 * UNITS))
#define EVICTABLE MAX(written, low)

byte committed, written, low, cache_low; /* the last two are the floors */
byte lock[UNITS], lap[UNITS];            /* one word */
byte owner[UNITS];                       /* a block's number in the lane, plus 1 */
byte bytes[2 * UNITS], location[CELLS], disk[LAST];
byte pending; /* the lane's end, while its newest row may get a final */
/* The C has neither of these: what each row should read as, and the end of those that aged out. */
byte truth[LAST], aged_out;

#define IS_FREE(unit) (lock[unit] == FREE || lock[unit] >= STAMP)
#define END_OF(unit) MIN(2 * owner[unit], committed)

#ifdef NO_STAMP
#define UNLOCK lock[unit] = FREE
#else
#define UNLOCK lock[unit] = STAMP + committed
#endif

active proctype writer() {
    byte unit;
    bit held;
    goto write;
successor:
    atomic { lock[unit] = (lock[unit] == WRITER -> FREE : lock[unit]); held = false }
write:
    do
    :: committed == LAST -> break
#ifdef TAIL
    :: atomic { pending && pending == committed -> unit = UNIT_OF(committed - 1) }
        if
        :: atomic { IS_FREE(unit) && owner[unit] == (committed - 1) / 2 + 1 -> lock[unit] = WRITER }
#ifdef SETTLE_BEFORE_THE_FINAL
            STEP(pending = 0);
#endif
            STEP(truth[committed - 1] = 100 + committed; bytes[SLOT_OF(committed - 1)] = 100 + committed);
            STEP(UNLOCK)
        :: else
        fi;
        STEP(pending = 0)
#endif
#ifdef INDEX_IGNORES_WRITTEN
    :: committed < LAST ->
#else
    :: committed < LAST && committed < EVICTABLE + CELLS ->
#endif
        STEP(low = MAX(low, (committed >= CELLS -> committed - CELLS + 1 : 0)); unit = UNIT_OF(committed));
        atomic {
            held = IS_FREE(unit) && owner[unit] == committed / 2 + 1;
            lock[unit] = (held -> WRITER : lock[unit])
        }
        if
        :: !held ->
            STEP(cache_low = MAX(cache_low, (committed % 2 -> committed : 0)));
#ifdef CACHE_IGNORES_WRITTEN
            atomic { IS_FREE(unit) -> lock[unit] = WRITER; lap[unit]++ }
#else
            atomic { IS_FREE(unit) && END_OF(unit) <= EVICTABLE -> lock[unit] = WRITER; lap[unit]++ }
#endif
            STEP(cache_low = MAX(cache_low, END_OF(unit)));
            STEP(owner[unit] = committed / 2 + 1)
        :: else -> held = false
        fi;
        STEP(location[committed % CELLS] = GARBAGE; truth[committed] = committed + 1;
             bytes[SLOT_OF(committed)] = committed + 1);
#ifdef TAIL
        STEP(committed++; pending = committed); /* pending.pml has the two copies that make it so */
#else
        STEP(committed++);
#endif
        STEP(UNLOCK)
    od
}

active proctype monitor() {
    byte unit, seen, seen_lap, takings;
end_idle:
    do
    :: atomic {
            takings < TAKINGS -> takings++;
            select (unit : 0 .. UNITS - 1); seen = lock[unit]; seen_lap = lap[unit]
        }
        if
        :: (seen == FREE || seen >= STAMP) && END_OF(unit) <= EVICTABLE ->
            if
            :: atomic { lock[unit] == seen && lap[unit] == seen_lap -> lock[unit] = MONITOR; lap[unit]++ }
#ifndef PUNCH_BEFORE_EVICTING
                cache_low = MAX(cache_low, END_OF(unit));
#endif
                d_step { bytes[2 * unit] = GARBAGE; bytes[2 * unit + 1] = GARBAGE }
                d_step { cache_low = MAX(cache_low, END_OF(unit)); owner[unit] = 0; lock[unit] = FREE }
            :: else
            fi
        :: else
        fi;
        d_step { unit = 0; seen = 0; seen_lap = 0 }
    od
}

/* It writes one row at a time. */
active proctype flusher() {
    byte position, copy;
end_idle:
    do
#ifdef TAIL_IS_WRITTEN
    :: atomic { EVICTABLE < committed -> position = EVICTABLE }
#else
    :: atomic { EVICTABLE < committed - (pending == committed) -> position = EVICTABLE }
#endif
        copy = bytes[SLOT_OF(position)];
#ifdef FLUSHER_DOES_NOT_LOOK_AGAIN
        if
        :: true ->
#else
        if
        :: position < low
        :: else ->
#endif
            d_step { assert(copy != GARBAGE); disk[position] = copy }
#ifdef WRITTEN_BEFORE_THE_LOCATION
            written = position + 1;
#endif
            location[position % CELLS] = position;
            written = position + 1
        fi;
        d_step { position = 0; copy = 0 }
    od
}

#ifdef DELETE_WHAT_IS_HELD
#define NEEDED written
#else
#define NEEDED low
#endif

/* The owner drops rows when the disk is short, and deletes the segments that no lane needs. */
active proctype cleaner() {
    byte position;
end_idle:
    do
#ifdef DROP_IGNORES_WRITTEN
    :: atomic { low < committed -> low++ }
#else
    :: atomic { low < written -> low++ }
#endif
    :: d_step { for (position : 1 .. NEEDED) { disk[position - 1] = 0 }; position = 0 }
    od
}

#ifdef TAIL
active proctype other_writer() {
    byte seen;
end_idle:
    atomic { committed && committed <= EVICTABLE + 1 -> seen = committed }
    d_step { low = MAX(low, seen); aged_out = seen }
}
#endif

#ifdef READER
active proctype reader() {
    byte position, copy, at;
end_empty:
    /* Until it has its final, a tail is not sampled. */
    atomic {
        low < committed - (pending == committed);
        position = low;
        do
        :: position + 1 < committed - (pending == committed) -> position++
        :: break
        od
    }
    if
    :: position >= cache_low ->
        copy = bytes[SLOT_OF(position)];
#ifndef READER_DOES_NOT_FALL_BACK
        copy = (position >= cache_low -> copy : 0)
#endif
    :: else
    fi;
    if
    :: !copy ->
        at = location[position % CELLS];
        copy = (at < LAST -> disk[at] : 0)
    :: else
    fi;
#ifdef READER_TRUSTS_THE_DISK
    assert(copy == truth[position])
#else
    assert(position < low || copy == truth[position])
#endif
}
#endif

active proctype no_row_is_lost() {
    byte position;
end_sound:
    do
    :: d_step {
            assert(MAX(low, cache_low) <= MAX(written, aged_out));
            for (position : low .. written - 1) { assert(disk[position] == truth[position]) }
            position = 0
        }
    od
}
