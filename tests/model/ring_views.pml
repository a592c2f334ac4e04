/* Views that outlive a lease: end_writing, end_reading, withhold, views_detach and
 * free_overdue_slots. ring.pml has the search for a slot, which is one step here.
 * SLOTS, READERS, ROLLOUTS and MOST_WITHHELD come from check.py. With BARRIER, after its first
 * rollout the reader waits for the writer to fill every slot, and it drops no view. */
#include "crashes.pml"

#define FREE 0
#define WRITING 1
#define FILLED 2
#define READING 3

byte phase[SLOTS], holder[SLOTS], data[SLOTS], written, read, dropped;
bit settled[SLOTS], orphaned[SLOTS];

/* For the assertions only. */
byte rollout_in[SLOTS], exiting, died_reading;
bit writer_done;

#define COUNT(test) (test(0) + test(1) + (SLOTS > 2 && test(SLOTS - 1)))
#define IS_FREE(i) (phase[i] == FREE)
#define IS_FILLED(i) (phase[i] == FILLED)
#define IS_WITHHELD(i) (phase[i] == READING && settled[i])
#define IS_WITHHELD_ALIVE(i) (IS_WITHHELD(i) && !orphaned[i])
#define IS_LOST(i) (orphaned[i] && !settled[i])
#define IS_ORPHANED(i) orphaned[i]
#define IS_MINE(i) (IS_WITHHELD_ALIVE(i) && holder[i] == _pid)
#define CHOOSE(test) \
    if :: test(0) -> slot = 0 :: test(1) -> slot = 1 :: test(SLOTS - 1) -> slot = SLOTS - 1 fi
#define RELEASE phase[slot] = FREE; holder[slot] = 0; settled[slot] = false

active proctype writer() {
    byte slot;
    do
    :: atomic { written < ROLLOUTS && COUNT(IS_FREE) -> CHOOSE(IS_FREE); phase[slot] = WRITING }
        atomic { data[slot] = written + 1; rollout_in[slot] = data[slot] }
#ifdef PUBLISH_BEFORE_DETACHING
        atomic { written++; phase[slot] = FILLED }
        data[slot] = 0 /* through a derived view */
#else
        atomic { written++; phase[slot] = FILLED; slot = 0 }
#endif
    :: atomic {
        !COUNT(IS_FREE) && COUNT(IS_ORPHANED) && written < ROLLOUTS -> CHOOSE(IS_ORPHANED);
#ifdef WITHHELD_COUNTS_AS_LOST
        dropped++;
#else
        dropped = dropped + IS_LOST(slot);
#endif
        orphaned[slot] = false; RELEASE; slot = 0
    }
    :: atomic { written == ROLLOUTS -> writer_done = true; break }
    od
}

/* The copy is what the views show from now on. */
inline detach() {
#ifdef FREE_BEFORE_COPYING
    STEP(RELEASE);
    STEP(assert(data[slot] == view[slot]); view[slot] = 0; slot = 0)
#else
    STEP(assert(data[slot] == view[slot]); view[slot] = 0);
    STEP(RELEASE; slot = 0)
#endif
}

#ifdef BARRIER
#define MAY_READ (!read || COUNT(IS_FILLED) == SLOTS || writer_done)
#define MAY_DIE(i) false
#else
#define MAY_READ true
#define MAY_DIE(i) IS_MINE(i)
#endif

active [READERS] proctype reader() {
    byte slot, count, view[SLOTS]; /* what each view of shared memory must show, or 0 */
    bit in_exit;
end_idle:
    do
    :: atomic {
        MAY_READ && COUNT(IS_FILLED) -> CHOOSE(IS_FILLED);
        phase[slot] = READING; holder[slot] = _pid; view[slot] = rollout_in[slot];
#ifdef READ_COUNTED_AT_THE_LEASE
        read++
#endif
    }
        STEP(assert(data[slot] == view[slot]); exiting++; in_exit = true);
#ifdef COUNT_BEFORE_SETTLING
        STEP(count = COUNT(IS_WITHHELD) + 1);
#endif
#ifdef READ_COUNTED_AT_THE_LEASE
        STEP(settled[slot] = true);
#else
        STEP(settled[slot] = true; read++);
#endif
#ifdef FREE_WHILE_VIEWED
        STEP(RELEASE);
        STEP(assert(data[slot] == view[slot]));
#endif
#ifndef COUNT_BEFORE_SETTLING
        STEP(count = COUNT(IS_WITHHELD));
#endif
        do
        :: atomic { count > MOST_WITHHELD && COUNT(IS_MINE) -> CHOOSE(IS_MINE) }
            detach();
            STEP(count = COUNT(IS_WITHHELD))
        :: else -> break
        od;
        atomic {
            exiting--; in_exit = false; slot = 0; count = 0;
            assert(exiting || COUNT(IS_WITHHELD_ALIVE) <= MOST_WITHHELD)
        }
    :: atomic {
        COUNT(MAY_DIE) -> CHOOSE(MAY_DIE);
        assert(data[slot] == view[slot]); view[slot] = 0; RELEASE; slot = 0
    }
#ifndef NO_UNBLOCKER
    :: atomic { !COUNT(IS_FREE) && COUNT(IS_MINE) -> CHOOSE(IS_MINE) }
        detach()
#endif
    od;
successor:
    atomic {
        for (slot : 0 .. SLOTS - 1) {
            if
            :: phase[slot] == READING && holder[slot] == _pid && !orphaned[slot] ->
                orphaned[slot] = true; died_reading = died_reading + !settled[slot]
            :: else
            fi;
            view[slot] = 0
        }
        exiting = exiting - in_exit; in_exit = false; slot = 0; count = 0;
        goto end_idle
    }
}

/* When nobody can move, the writer is through, and each rollout is counted once, as what it was. */
active proctype at_rest() {
    timeout;
    assert(writer_done);
    assert(dropped + COUNT(IS_LOST) == died_reading && read + died_reading == written)
}
