/* A stored-once lane's two copies of its newest step's next values: remember_last_step,
 * settle_last_step and raw_read_pending. The LAST step that is written comes from check.py. */
#include "crashes.pml"

byte committed, ends[2], head[2], tail[2]; /* the halves of the values have their step's end */
byte final_of[LAST + 1];                   /* by a step's end */

#ifdef ONE_COPY
#define SPARE 0
#else
#define SPARE (ends[0] == committed)
#endif
#define HAS(end) ((end) && (ends[0] == (end) || ends[1] == (end)))

active proctype writer() {
    bit copy;
successor:
    copy = 0;
    if
    :: atomic { HAS(committed) -> copy = ends[1] == committed }
#ifdef DROP_BEFORE_SETTLING
        STEP(ends[copy] = 0);
#endif
        STEP(final_of[committed] = head[copy]);
        STEP(ends[copy] = 0)
    :: else
    fi;
    do
    :: committed == LAST -> break
    :: atomic { committed < LAST -> copy = SPARE }
#ifndef END_STAYS_WHILE_WRITING
        STEP(ends[copy] = 0);
#endif
        STEP(head[copy] = committed + 1);
        STEP(tail[copy] = committed + 1);
#ifdef COMMIT_FIRST
        STEP(committed++);
        STEP(ends[copy] = committed)
#else
        STEP(ends[copy] = committed + 1);
        STEP(committed++)
#endif
    od
}

active proctype the_newest_step_has_its_next_values() {
end_sound:
    atomic { committed && !HAS(committed) && final_of[committed] != committed -> assert(false) }
}

active proctype snapshot() {
    byte end;
    bit copy, whole;
    end = committed;
end_none:
    atomic { HAS(end) -> copy = ends[1] == end }
    whole = head[copy] == end;
    whole = whole && tail[copy] == end;
    assert(whole || ends[copy] != end)
}
