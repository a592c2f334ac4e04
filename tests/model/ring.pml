/* A ring: ring_lease_free, ring_publish, ring_lease_filled, ring_release, ring_mask, and the
 * guard's ring_peek, ring_scan and ring_store_verdict.
 * SLOTS, WRITERS, READERS and ROLLOUTS come from check.py. */
#include "crashes.pml"

#define FREE 0
#define WRITING 1
#define FILLED 2
#define READING 3
#define NONE 255

#define STATE(generation, holder, phase) ((generation) * 32 + (holder) * 4 + (phase))
#define GENERATION(state) ((state) / 32)
#define HOLDER(state) ((state) / 4 % 8)
#define PHASE(state) ((state) % 4)
#define IS_BAD(half) ((half) % 2)

byte state[SLOTS], sequence[SLOTS], published[SLOTS], verdict[SLOTS], written;
byte head[SLOTS], tail[SLOTS]; /* a rollout's two halves: 2 * its number, plus 1 if it is bad */
byte last_ticket = WRITERS + READERS;
bit dead[8];

/* For the assertions only. */
byte begun, acknowledged, taken, writer_of[ROLLOUTS + 1], writers_done;

#ifdef DEAD_HOLDERS_STAY
#define RECLAIMABLE(state) false
#elif defined(LIVE_HOLDERS_ARE_FREED)
#define RECLAIMABLE(state) (PHASE(state) % 2 == 1)
#else
#define RECLAIMABLE(state) (PHASE(state) % 2 == 1 && dead[HOLDER(state)])
#endif

#ifdef DROP_OLDEST
#define HAS_ROOM(i) (PHASE(state[i]) % 2 == 0 || RECLAIMABLE(state[i]))
#else
#define HAS_ROOM(i) (PHASE(state[i]) == FREE || RECLAIMABLE(state[i]))
#endif
#define IS_FILLED(i) (PHASE(state[i]) == FILLED)
#define ANY(test) (test(0) || test(SLOTS / 2) || test(SLOTS - 1))

#ifdef STORE_FOR_SWAP
#define SWAP(to) won = true; seen = to; state[slot] = seen
#else
#define SWAP(to) won = state[slot] == seen; seen = to; state[slot] = (won -> seen : state[slot])
#endif

#define LOCALS byte ticket = _pid + 1, slot, seen, i, look, rank, lowest, again, again_seen; bit won
#define BE_REPLACED \
    dead[ticket] = true; last_ticket++; ticket = last_ticket; slot = 0; seen = 0; won = 0

inline find_oldest(phase, found, found_state) {
    atomic { found = NONE; found_state = 0 }
    do
    :: atomic { i < SLOTS -> look = state[i] }
        d_step {
            rank = (published[i] == GENERATION(look) && look -> sequence[i] + 1 : 0);
            if
            :: PHASE(look) == phase && (found == NONE || rank < lowest) ->
                found = i; found_state = look; lowest = rank
            :: else
            fi;
            i++; look = 0; rank = 0
        }
    :: atomic { else -> i = 0; lowest = 0; break }
    od
}

inline find_oldest_filled() {
    find_oldest(FILLED, slot, seen);
#ifndef ONE_PASS
    do
    :: slot == NONE -> break
    :: else ->
        find_oldest(FILLED, again, again_seen);
        if
        :: atomic { again == slot && again_seen == seen -> again = 0; again_seen = 0; break }
        :: atomic { else -> slot = again; seen = again_seen; again = 0; again_seen = 0 }
        fi
    od
#endif
}

active [WRITERS] proctype writer() {
    LOCALS;
    byte rollout;
next:
    if
    :: atomic {
        begun < ROLLOUTS -> begun++; writer_of[begun] = _pid; rollout = 2 * begun;
#ifdef GUARDED
        if :: rollout++ :: skip fi
#endif
    }
    :: atomic { else -> writers_done++; goto done }
    fi;
wait:
    ANY(HAS_ROOM);
    find_oldest(FREE, slot, seen);
    if
    :: atomic { slot == NONE -> slot = 0; won = false }
        do
        :: atomic { slot < SLOTS -> seen = state[slot] }
            if
            :: RECLAIMABLE(seen) ->
                d_step { SWAP(STATE(GENERATION(seen), 0, FREE)) }
                goto wait
            :: atomic { else -> slot++; seen = 0 }
            fi
        :: else -> break
        od;
#ifdef DROP_OLDEST
        find_oldest_filled();
        if :: slot == NONE -> goto wait :: else fi
#else
        goto wait
#endif
    :: else
    fi;
    d_step { SWAP(STATE(GENERATION(seen) + 1, ticket, WRITING)) }
    if :: !won -> goto wait :: else fi;
    STEP(head[slot] = rollout);
#ifndef PUBLISH_BEFORE_WRITING
    STEP(tail[slot] = rollout);
#endif
    STEP(rank = written; written++);
    STEP(sequence[slot] = rank; rank = 0);
    STEP(published[slot] = GENERATION(seen));
    STEP(SWAP(STATE(GENERATION(seen), 0, FILLED)); assert(won);
         acknowledged = acknowledged | 1 << rollout / 2);
#ifdef PUBLISH_BEFORE_WRITING
    tail[slot] = rollout;
#endif
    atomic { slot = 0; seen = 0; rollout = 0; goto next }
successor:
    atomic { BE_REPLACED; rollout = 0; rank = 0; goto next }
done:
}

active [READERS] proctype reader() {
    LOCALS;
    byte rollout, latest[WRITERS];
    bit bad;
    goto search; /* at any time, even into an empty ring; later searches wait, so that it can rest */
end_idle:
    ANY(IS_FILLED);
search:
    find_oldest_filled();
    if :: slot == NONE -> goto end_idle :: else fi;
    d_step {
        SWAP(STATE(GENERATION(seen), ticket, READING));
        if
        :: won ->
            rollout = head[slot] / 2;
            assert(!(taken >> rollout & 1) && rollout > latest[writer_of[rollout]]);
            taken = taken | 1 << rollout;
            latest[writer_of[rollout]] = rollout
        :: else
        fi
    }
    if :: !won -> goto end_idle :: else fi;
#ifdef GUARDED
    if
#ifdef VERDICT_WITHOUT_GENERATION
    :: atomic { verdict[slot] -> bad = verdict[slot] % 2 }
#else
    :: atomic { verdict[slot] / 2 == GENERATION(seen) -> bad = verdict[slot] % 2 }
#endif
    :: else -> bad = IS_BAD(tail[slot])
    fi;
#endif
#ifdef MASKING
    /* The head stands for the values that led to the bad one, which a dump must not see zeroed. */
    if
    :: bad ->
        assert(head[slot] == 2 * rollout + 1 && tail[slot] == head[slot]);
#ifndef ZERO_BEFORE_WITHDRAWING
        STEP(published[slot] = 0);
#endif
        STEP(head[slot] = 2 * rollout);
        STEP(tail[slot] = 2 * rollout; bad = 0);
#ifdef ZERO_BEFORE_WITHDRAWING
        STEP(published[slot] = 0);
#endif
    :: else
    fi;
#endif
    STEP(assert(head[slot] == 2 * rollout + bad && tail[slot] == head[slot]);
         SWAP(STATE(GENERATION(seen), 0, FREE)); assert(won));
    atomic { slot = 0; seen = 0; rollout = 0; bad = 0; goto end_idle }
successor:
    atomic { BE_REPLACED; rollout = 0; bad = 0; goto end_idle }
}

#ifdef GUARDED
#ifdef GUARD_SCANS_UNPUBLISHED
#define IS_JUDGED(i) (verdict[i] / 2 == GENERATION(state[i]))
#else
#define IS_JUDGED(i) (verdict[i] / 2 == GENERATION(state[i]) || PHASE(state[i]) == WRITING || \
                      published[i] != GENERATION(state[i]))
#endif

#if defined(WITHDRAWAL_UNCHECKED) || defined(GUARD_SCANS_UNPUBLISHED)
#define UNCHANGED (GENERATION(state[slot]) == generation)
#else
#define UNCHANGED (GENERATION(state[slot]) == generation && published[slot] == generation)
#endif

/* The guard holds nothing and makes one store, so its death is the same as its never going on. */
active proctype guard() {
    byte slot, generation;
    bit bad, head_bad;
end_idle:
    atomic {
        if
        :: !IS_JUDGED(0) -> slot = 0
        :: !IS_JUDGED(SLOTS - 1) -> slot = SLOTS - 1
        fi;
        generation = GENERATION(state[slot])
    }
#ifdef MASKING
    head_bad = IS_BAD(head[slot]);
#endif
    bad = IS_BAD(tail[slot]);
    if
    :: UNCHANGED ->
#ifdef MASKING
        assert(bad == head_bad);
#endif
        verdict[slot] = 2 * generation + bad
    :: else
    fi;
    atomic { slot = 0; generation = 0; bad = 0; head_bad = 0; goto end_idle }
}
#endif

/* When nobody can move, no writer is stuck, and a blocking ring has handed over all that it took. */
active proctype at_rest() {
    timeout;
    assert(writers_done == WRITERS);
#ifndef DROP_OLDEST
    assert(taken == acknowledged)
#endif
}
