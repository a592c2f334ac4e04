/* The three copies of weights.c: publishers, one reader that fills the caller's arrays, and with
 * GUARD a guard that may arrive at any moment. A copy has two halves, and each holds the number of
 * the publish that wrote it.
 *
 * Pins only steer the publisher's choice, so here it may take any copy that the rules allow. That
 * covers any number of other readers, in any state. With SENIOR the reader is the one that began
 * first and its pin never expires, and it must then lose no copy that it has pinned in time. */
#include "crashes.pml"

#define NONE 3

byte written;                     /* the newest version */
byte stamp[3], left[3], right[3]; /* a stamp of 0: being written */
bit checked[3];                   /* part of the stamp's word */
bit turn, guard_on;
byte pinned;                      /* the version that the reader has pinned */

byte publishes;
bit is_bad[PUBLISHES + 1];
byte contents[PUBLISHES + 1]; /* which publish each version came from */
byte must_survive;            /* a version that was pinned while it was the newest */

#define FIND(version) \
    (stamp[0] == version -> 0 : (stamp[1] == version -> 1 : (stamp[2] == version -> 2 : NONE)))

#ifdef NEWEST_IS_TAKEN
#define IS_SPARE(c) true
#else
#define IS_SPARE(c) (!written || stamp[c] != written)
#endif

/* A dead publisher's stamp, which the next version would duplicate, goes first. */
#ifdef DEAD_STAMP_STAYS
#define IS_DUE(c) true
#else
#define IS_DUE(c) (FIND(written + 1) == NONE || stamp[c] == written + 1)
#endif

/* A reader that lost this copy would have only the unchecked newest version to finish with. */
#ifdef PREDECESSOR_IS_TAKEN
#define IS_FALLBACK(c) false
#else
#define IS_FALLBACK(c) \
    (guarded && written > 1 && stamp[c] == written - 1 && !checked[FIND(written) % 3])
#endif

#if defined(SENIOR) && !defined(PINS_ARE_IGNORED)
#define IS_SENIORS(c) (pinned && stamp[c] == pinned)
#else
#define IS_SENIORS(c) false
#endif

#define MAY_TAKE(c) (IS_SPARE(c) && IS_DUE(c) && !IS_FALLBACK(c) && !IS_SENIORS(c))

active [PUBLISHERS] proctype publisher() {
    byte number, copy, version;
    bit guarded, has_turn;
successor:
    atomic {
        turn = (has_turn -> 0 : turn);
        has_turn = 0; number = 0; copy = 0; version = 0; guarded = 0
    }
end:
    atomic {
#ifdef NO_TURN
        publishes < PUBLISHES ->
#else
        publishes < PUBLISHES && !turn ->
#endif
        turn = 1; has_turn = 1; publishes++; number = publishes;
#ifdef GUARD
        if :: is_bad[number] = 1 :: skip fi
#endif
    }
    STEP(guarded = guard_on);
    atomic { /* only the holder of the turn changes what this reads, apart from the pin */
        version = written + 1;
        if
        :: MAY_TAKE(0) -> copy = 0
        :: MAY_TAKE(1) -> copy = 1
        :: MAY_TAKE(2) -> copy = 2
        :: else -> assert(false)
        fi
    }
#ifdef CLEAR_AFTER_WRITING
    STEP(left[copy] = number);
    STEP(stamp[copy] = 0);
#else
    STEP(assert(!must_survive || stamp[copy] != must_survive); stamp[copy] = 0);
    STEP(left[copy] = number);
#endif
#ifndef STAMP_BEFORE_WRITING
    STEP(right[copy] = number);
#endif
    if
    :: guarded && is_bad[number]
    :: else ->
        STEP(stamp[copy] = version; checked[copy] = guarded);
        STEP(written = version; contents[version] = number);
#ifdef STAMP_BEFORE_WRITING
        STEP(right[copy] = number)
#endif
    fi;
    goto successor
}

#ifdef GUARD
active proctype guard() {
    guard_on = 1
}
#endif

active proctype reader() {
    byte version, copy, own_left, own_right, attempts;
    bit guarded, is_checked, found_bad;
end:
    written > 0;
    guarded = guard_on;
again:
    atomic { version = written; pinned = 0; must_survive = 0 }
    /* The stamps are read one by one. */
    if
    :: atomic { stamp[0] == version -> copy = 0; is_checked = checked[0] }
    :: else ->
        if
        :: atomic { stamp[1] == version -> copy = 1; is_checked = checked[1] }
        :: else ->
            if
            :: atomic { stamp[2] == version -> copy = 2; is_checked = checked[2] }
            :: else ->
                assert(written != version); /* so a reader never waits for a publisher */
                goto again
            fi
        fi
    fi;
#ifdef SENIOR
    d_step { pinned = version; must_survive = (written == version -> version : 0) }
#endif
#ifndef READER_DOES_NOT_SCAN
    if
    :: guarded && !is_checked && attempts == 0 ->
        found_bad = is_bad[left[copy]];
        if
        :: found_bad && stamp[copy] == version ->
            assert(is_bad[contents[version]] && !own_left && !own_right);
            goto done
        :: else -> found_bad = 0
        fi
    :: else
    fi;
#endif
    d_step { attempts = 1; own_left = left[copy] }
#ifdef RECHECK_BEFORE_COPYING
    if :: stamp[copy] != version -> goto again :: else fi;
    own_right = right[copy];
#else
    own_right = right[copy];
    if
#ifdef READER_GIVES_UP
    :: stamp[copy] != version
#else
    :: stamp[copy] != version -> goto again
#endif
    :: else
    fi;
#endif
    assert(own_left == contents[version] && own_right == contents[version]);
    assert(!(guarded && is_bad[own_left]));
done:
    atomic { pinned = 0; must_survive = 0 }
}
