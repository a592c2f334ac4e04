/* A log of UNITS blocks, and one lane whose every row takes one for its final before it is
 * committed: pool_evict and pool_take_back.
 * Another lane's writer reuses the units, at any time and however slowly.
 * pool.pml has the finer steps of a lock. */
#include "crashes.pml"

#define NOBODY 0
#define WRITER 1
#define TAKER 2
#define MIN(a, b) ((a) < (b) -> (a) : (b))

byte holder[UNITS], owner[UNITS]; /* an owner is a position plus 1 */
byte finals[UNITS], unit_of[LAST];
byte committed, low, generation, named_end; /* `low` is the floor, and shares a word with the next */
/* The C has neither of these. `due` is the highest floor that the reuse of finals has called for. */
byte due;
byte serves[UNITS]; /* as `owner`, but a death at once takes away the rows that it did not commit */

#ifdef RAISE_IGNORES_THE_GENERATION
#define UNCHANGED (low == seen_low)
#else
#define UNCHANGED (low == seen_low && generation == seen_generation)
#endif

active proctype writer() {
    byte unit, each;
    goto write;
successor:
    atomic {
        for (each : 0 .. UNITS - 1) {
            holder[each] = (holder[each] == WRITER -> NOBODY : holder[each]);
            serves[each] = MIN(serves[each], committed)
        }
        due = MIN(due, committed); unit = 0; each = 0
    }
    if
    :: named_end > committed ->
#ifdef FLOOR_BEFORE_NAMES
        STEP(low = MIN(low, committed); generation++);
#endif
#ifndef NAMES_STAY
        for (each : 0 .. UNITS - 1) {
            STEP(owner[each] = MIN(owner[each], committed))
        }
#endif
#if !defined(FLOOR_STAYS) && !defined(FLOOR_BEFORE_NAMES)
        STEP(low = MIN(low, committed); generation++);
#endif
        STEP(named_end = committed; each = 0)
    :: else
    fi;
write:
    do
    :: committed == LAST -> break
    :: atomic { committed < LAST && holder[unit] == NOBODY -> holder[unit] = WRITER }
        STEP(low = MAX(low, owner[unit]); due = MAX(due, serves[unit]));
        STEP(named_end = committed + 1);
        STEP(owner[unit] = committed + 1; serves[unit] = committed + 1);
        STEP(finals[unit] = committed + 1; unit_of[committed] = unit; holder[unit] = NOBODY);
        STEP(committed++)
    :: atomic { committed < LAST -> unit = (unit + 1) % UNITS }
    od
}

active proctype taker() {
    byte unit, seen, seen_low, seen_generation;
    bit raised;
end_idle:
    do
    :: unit = (unit + 1) % UNITS
    :: atomic { holder[unit] == NOBODY && owner[unit] -> holder[unit] = TAKER }
        do
        :: d_step { seen_low = low; seen_generation = generation }
            seen = owner[unit];
            d_step {
                raised = seen_low >= seen || UNCHANGED;
                if
                :: raised ->
                    low = (seen_low >= seen -> low : seen);
                    due = MAX(due, serves[unit])
                :: else
                fi;
                seen = 0; seen_low = 0; seen_generation = 0
            }
            if
            :: raised -> break
            :: else
            fi
        od;
        atomic { owner[unit] = 0; serves[unit] = 0; raised = false }
        d_step { finals[unit] = 0; holder[unit] = NOBODY }
    od
}

active proctype held_rows_have_their_finals() {
    byte position;
end_empty:
    atomic {
        low < committed;
        for (position : low .. committed - 1) { assert(finals[unit_of[position]] == position + 1) }
    }
}

active proctype no_row_goes_early() {
end_sound:
    atomic { MIN(low, committed) > due -> assert(false) }
}
