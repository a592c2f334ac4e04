/* One lane under a quarantining guard: append_rows, scan_ahead and sample_chunk. It goes round
 * in CAPACITY cells, as with private blocks. Those and the LAST position come from check.py. */
#include "crashes.pml"

#define MOST_PIECE 2

byte low, committed, scanned_end, bad_end;
byte head[CAPACITY], tail[CAPACITY]; /* a row's halves: position + 1, and twice that + 1 if bad */
bit verdicts[CAPACITY];

#define OLDEST low /* the floor */
#define EVICTED (committed + count > CAPACITY -> committed + count - CAPACITY : 0)
#define CELL(position) ((position) % CAPACITY)
#define IS_BAD(half) ((half) % 2)

#ifdef SUCCESSOR_LOWERS_THE_FLOOR
#define EVICT STEP(low = EVICTED)
#else
#define EVICT STEP(low = MAX(low, EVICTED))
#endif

active proctype writer() {
    byte position, count, end;
successor:
    atomic { position = 0; count = 0; end = 0 }
    if
    :: atomic {
        committed < LAST;
        if
        :: count = 1
        :: CELL(committed) + MOST_PIECE <= CAPACITY && committed + MOST_PIECE <= LAST ->
            count = MOST_PIECE
        fi;
        position = committed;
        end = committed + count
    }
    :: else -> goto done
    fi;
#ifndef EVICT_AFTER_WRITING
    EVICT;
#endif
#ifdef COMMIT_BEFORE_WRITING
    STEP(committed = end);
#endif
    do
    :: position < end ->
        STEP(head[CELL(position)] = position + 1);
        if
        :: d_step { tail[CELL(position)] = 2 * position + 2; position++ }
        :: d_step { tail[CELL(position)] = 2 * position + 3; position++ }
        :: DIE
        fi
    :: else -> break
    od;
#ifdef EVICT_AFTER_WRITING
    EVICT;
#endif
    STEP(committed = end);
    goto successor;
done:
}

active proctype guard() {
    byte position, end;
    bit bad;
successor:
    atomic { position = 0; end = 0; bad = 0 }
end_idle:
    atomic { scanned_end < committed -> end = committed }
    position = MAX(scanned_end, OLDEST);
    if
    :: atomic { position >= end -> goto successor }
    :: atomic { else -> end = 0 }
    fi;
    bad = IS_BAD(tail[CELL(position)]);
#ifdef END_BEFORE_VERDICT
    STEP(scanned_end = position + 1);
#endif
    STEP(bad_end = (bad -> position + 1 : bad_end));
    STEP(verdicts[CELL(position)] = bad);
    STEP(scanned_end = position + 1);
    goto successor
}

/* However many writers die, they displace no more than one piece of acknowledged rows. */
active proctype rows_stay() {
end_watching:
    atomic { low + CAPACITY > committed + MOST_PIECE -> assert(false) }
}

/* Readers write nothing, so one reader of one row, at any time, stands for all. */
active proctype reader() {
    byte position, end;
    bit whole, copied_bad, has_verdict, may_be_bad, bad, intact;
    end = committed;
end_starved:
    atomic {
        OLDEST < end;
        position = OLDEST;
        do
        :: position + 1 < end -> position++
        :: break
        od;
        end = 0
    }
    has_verdict = position < scanned_end;
    may_be_bad = has_verdict && position < bad_end;
#ifdef RECHECK_BEFORE_COPYING
    intact = position >= OLDEST;
#endif
    whole = head[CELL(position)] == position + 1;
    d_step {
        whole = whole && tail[CELL(position)] / 2 == position + 1;
        copied_bad = IS_BAD(tail[CELL(position)])
    }
#ifdef RECHECK_BEFORE_VERDICT
    intact = position >= OLDEST;
#endif
    if
    :: has_verdict -> bad = may_be_bad && verdicts[CELL(position)]
#ifdef READER_DOES_NOT_SCAN
    :: else
#else
    :: else -> bad = IS_BAD(tail[CELL(position)])
#endif
    fi;
#if !defined(RECHECK_BEFORE_COPYING) && !defined(RECHECK_BEFORE_VERDICT)
    intact = position >= OLDEST;
#endif
    assert(!intact || whole && bad == copied_bad)
}
