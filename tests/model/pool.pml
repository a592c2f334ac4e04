/* Two lanes that share a pool of BLOCKS blocks of two rows: block_hold and append_rows.
 * Lane 0 writes FAST rows and lane 1 SLOW. One of READER, GUARD, MARKS and SAMPLER adds the peers
 * that read, and that store beside the rows, however late. With TAKES_UP instead, a successor may
 * resume the empty block that a dead writer left, or finish a turn that was abandoned. */
#include "crashes.pml"

#define ROWS 2
#define CELLS (BLOCKS * ROWS)
#define ENTRIES BLOCKS
#define NOBODY 0
#define DEAD (2 + crashes) /* a dead writer's ticket never comes back */

byte cursor, lap[BLOCKS], holder[BLOCKS], owner[BLOCKS]; /* an owner is the id of the first row */
byte table[2 * ENTRIES], low[2], committed[2];           /* `low` is a lane's floor */
byte rows[CELLS];
byte counted[BLOCKS]; /* the lane plus 1 whose invalid rows the block counts */
#ifdef TAKES_UP
byte used[BLOCKS];  /* the lap of `used_turn` */
byte named[BLOCKS]; /* only for a check: the lap in which the block got its owner */
#define NOTE_NAMING named[block] = lap[block]
#define MAY_TAKE_UP again
#else
#define NOTE_NAMING skip
#define MAY_TAKE_UP false
#endif

#define ID(lane, position) (2 * (position) + (lane) + 1)
#define LANE_OF(id) (((id) - 1) % 2)
#define POSITION_OF(id) (((id) - 1) / 2)
#define IS_BAD(id) ((id) % 4 == 1 || (id) == 4)
#define ENTRY(lane, position) table[(lane) * ENTRIES + (position) / ROWS % ENTRIES]
#define CELL(lane, position) (ENTRY(lane, position) * ROWS + (position) % ROWS)
#define BLOCK_END(id) ((POSITION_OF(id) / ROWS + 1) * ROWS)
#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define RAISE(lane, to) low[lane] = MAX(low[lane], to)

#if defined(LIVE_HOLDERS_ARE_ROBBED)
#define IS_FREE(ticket) true
#elif defined(DEAD_HOLDERS_STAY)
#define IS_FREE(ticket) (ticket == NOBODY)
#else
#define IS_FREE(ticket) (ticket == NOBODY || ticket > 2)
#endif

#ifdef EVICT_IGNORES_THE_TABLE
#define LEADS_HERE true
#else
#define LEADS_HERE (ENTRY(LANE_OF(victim), POSITION_OF(victim)) == block)
#endif
/* The last row that an eviction takes lies in that block, or is gone already. */
#define IS_DUE(lane) (until <= low[lane] || ENTRY(lane, until - 1) == block)

#ifdef RESUME_IGNORES_THE_POSITION
#define IS_THE_ROWS_BLOCK true
#else
#define IS_THE_ROWS_BLOCK (POSITION_OF(owner[block]) / ROWS == committed[_pid] / ROWS)
#endif

#ifdef FINISH_IGNORES_THE_MARK
#define IS_UNUSED true
#else
#define IS_UNUSED (used[block] < turn)
#endif
#define IS_UNFINISHED (seen_lap < turn || (seen_lap == turn && seen_holder != NOBODY))
#define HAS_NEW_ROWS                                                                               \
    (owner[block] && named[block] == turn &&                                                       \
     committed[LANE_OF(owner[block])] > POSITION_OF(owner[block]) &&                               \
     ENTRY(LANE_OF(owner[block]), POSITION_OF(owner[block])) == block)

/* Locks the block in lap `turn`, if its lock's word is still the one seen. */
#define TRY_LOCK                                                                                   \
    locked = lap[block] == seen_lap && holder[block] == seen_holder;                               \
    holder[block] = (locked -> _pid + 1 : holder[block]);                                          \
    lap[block] = (locked -> turn : lap[block]); seen_lap = 0; seen_holder = 0

#define EVICT                                                                                      \
    if                                                                                             \
    :: victim ->                                                                                   \
        STEP(until = MIN(BLOCK_END(victim), committed[LANE_OF(victim)]));                          \
        STEP(until = (LEADS_HERE -> until : 0));                                                   \
        STEP(assert(until <= POSITION_OF(victim) || IS_DUE(LANE_OF(victim)));                      \
             RAISE(LANE_OF(victim), until); until = 0; victim = 0)                                 \
    :: else                                                                                        \
    fi

active [2] proctype writer() {
    byte block, turn, seen_lap, seen_holder, victim, until;
    bit locked, again;
successor:
#ifdef TAKES_UP
    again = true;
#endif
next_row:
    atomic {
        for (block : 0 .. BLOCKS - 1) {
            holder[block] = (holder[block] == _pid + 1 -> DEAD : holder[block])
        }
        block = 0; turn = 0; seen_lap = 0; seen_holder = 0; victim = 0; until = 0; locked = 0
    }
    if
    :: committed[_pid] == (_pid -> SLOW : FAST) -> goto done
    :: committed[_pid] != (_pid -> SLOW : FAST) && committed[_pid] % ROWS == 0 -> goto take
    :: committed[_pid] != (_pid -> SLOW : FAST) && (committed[_pid] % ROWS || MAY_TAKE_UP)
    fi;

    /* pool_resume: the lap in the lock's word shows that the owner has not changed since. */
    d_step { block = ENTRY(_pid, committed[_pid]); seen_lap = lap[block]; seen_holder = holder[block] }
    if
    :: owner[block] && LANE_OF(owner[block]) == _pid && IS_FREE(seen_holder) && IS_THE_ROWS_BLOCK ->
#ifdef RESUME_IGNORES_THE_LAP
        STEP(locked = IS_FREE(holder[block]); holder[block] = (locked -> _pid + 1 : holder[block]))
#else
        STEP(locked = lap[block] == seen_lap && holder[block] == seen_holder;
             holder[block] = (locked -> _pid + 1 : holder[block]))
#endif
    :: else
    fi;
    if
    :: locked ->
#if defined(TAKES_UP) && !defined(RESUME_DOES_NOT_MARK)
        STEP(used[block] = (again -> lap[block] : used[block]));
#endif
        goto write
    :: else
    fi;
#ifndef LOSER_KEEPS_ITS_FLOOR
    STEP(RAISE(_pid, (committed[_pid] % ROWS -> committed[_pid] : 0)));
#endif

take:
#ifdef TAKES_UP
    /* pool_finish_turn, for any turn of the last lap. */
    if
    :: atomic {
            again && cursor;
            if
            :: turn = cursor - 1
            :: cursor > 1 -> turn = cursor - 2
            fi;
            block = turn % BLOCKS; turn = turn / BLOCKS + 1;
            seen_lap = lap[block]; seen_holder = holder[block]
        }
        if
        :: IS_UNFINISHED && IS_FREE(seen_holder) && IS_UNUSED ->
            STEP(TRY_LOCK; assert(!locked || !HAS_NEW_ROWS); turn = 0)
        :: else
        fi;
        if
        :: locked -> goto evict
        :: else
        fi
    :: skip
    fi;
#endif
offer:
    STEP(turn = cursor / BLOCKS + 1; block = cursor % BLOCKS; cursor++; victim = 0;
         assert(cursor < 4 * (FAST + SLOW))); /* some block can always be had */
    victim = owner[block];
    d_step { seen_lap = lap[block]; seen_holder = holder[block] }
    if
    :: seen_lap >= turn -> goto offer
    :: seen_lap < turn && !IS_FREE(seen_holder) -> EVICT; goto offer
    :: else
    fi;
    STEP(TRY_LOCK; turn = 0);
    if
    :: !locked -> goto offer
    :: else
    fi;
evict:
    victim = owner[block];
#if !defined(EVICT_AFTER_WRITING) && !defined(OWNER_BEFORE_EVICTING)
    EVICT;
#endif
#ifndef LAST_OWNERS_NAME_STAYS
    STEP(owner[block] = 0);
#endif
#ifndef COUNT_AFTER_NAMING
    STEP(counted[block] = _pid + 1);
#endif
    STEP(owner[block] = ID(_pid, committed[_pid]); NOTE_NAMING);
#ifdef COUNT_AFTER_NAMING
    STEP(counted[block] = _pid + 1);
#endif
#ifdef OWNER_BEFORE_EVICTING
    EVICT;
#endif
#ifndef TABLE_AFTER_COMMITTING
    STEP(ENTRY(_pid, committed[_pid]) = block);
#endif
#ifdef TAKES_UP
    STEP(used[block] = lap[block]);
#endif

write:
#ifdef UNLOCK_BEFORE_WRITING
    STEP(holder[block] = NOBODY);
#endif
    STEP(assert(counted[block] == _pid + 1);
         rows[block * ROWS + committed[_pid] % ROWS] = ID(_pid, committed[_pid]));
#ifdef EVICT_AFTER_WRITING
    EVICT;
#endif
#ifdef UNLOCK_BEFORE_COMMITTING
    STEP(holder[block] = NOBODY);
#endif
    STEP(committed[_pid]++);
#ifdef TABLE_AFTER_COMMITTING
    STEP(ENTRY(_pid, committed[_pid] - 1) = block);
#endif
    STEP(holder[block] = (holder[block] == _pid + 1 -> NOBODY : holder[block]); again = false);
    goto next_row;
done:
}

/* Picks any row below `end` that is above its lane's floor. */
#define PICK(end)                                                                                  \
    atomic {                                                                                       \
        if                                                                                         \
        :: low[0] < end[0] -> lane = 0                                                             \
        :: low[1] < end[1] -> lane = 1                                                             \
        fi;                                                                                        \
        position = low[lane];                                                                      \
        do                                                                                         \
        :: position + 1 < end[lane] -> position++                                                  \
        :: break                                                                                   \
        od                                                                                         \
    }

#if defined(TAKES_UP)
/* This has many more states, so it checks the rows held in one step, and not as a reader would. */
active proctype rows_are_whole() {
    byte lane, position;
end_starved:
    atomic { PICK(committed); assert(rows[CELL(lane, position)] == ID(lane, position)) }
}
#elif defined(READER)
active proctype reader() {
    byte lane, position, cell;
    bit whole, intact;
end_starved:
    PICK(committed);
    cell = CELL(lane, position);
#ifdef RECHECK_BEFORE_COPYING
    intact = position >= low[lane];
#endif
    d_step { whole = rows[cell] == ID(lane, position); cell = 0 }
#ifndef RECHECK_BEFORE_COPYING
    intact = position >= low[lane];
#endif
    assert(!intact || whole)
}
#else
/* The guard's verdicts and the sampler's leaves. Each is stored by one process, lane after lane, so
 * a late store is followed by the right one before `noted_end` passes the cell's new row. */
byte notes[CELLS], noted_end[2];
#ifdef MARKS
bit reported[2 * FAST + 3];
/* The mark shares a byte with the writer's flags, so writing a row clears it. */
#define IS_MARKED(cell) (notes[cell] == rows[cell])
#endif

active proctype noter() {
    byte lane, position, cell, seen;
end_idle:
    do
    :: atomic {
            if
            :: MAX(noted_end[0], low[0]) < committed[0] -> lane = 0
            :: MAX(noted_end[1], low[1]) < committed[1] -> lane = 1
            fi;
            position = MAX(noted_end[lane], low[lane])
        }
        cell = CELL(lane, position);
        seen = rows[cell];
#ifdef END_BEFORE_NOTE
        noted_end[lane] = position + 1;
#endif
#ifdef MARKS
        if
        :: IS_BAD(seen) && position >= low[lane] ->
            d_step {
                reported[seen] = reported[seen] || !IS_MARKED(cell);
                notes[cell] = rows[cell]
            }
            d_step { notes[cell] = (position < low[lane] -> 0 : notes[cell]) }
        :: else
        fi;
#else
        notes[cell] = seen;
#endif
        d_step { noted_end[lane] = position + 1; lane = 0; position = 0; cell = 0; seen = 0 }
#ifdef SAMPLER
    :: PICK(noted_end); /* update_priorities */
        cell = CELL(lane, position);
#ifndef UPDATE_UNCHECKED
        if
        :: position >= low[lane] -> notes[cell] = ID(lane, position)
        :: else
        fi;
#else
        position = 0;
        cell = CELL(lane, position);
        notes[cell] = ID(lane, position);
#endif
        d_step { lane = 0; position = 0; cell = 0 }
#endif
    od
}

#ifdef MARKS
/* A reader that finds a bad row marks it, perhaps after its block has changed hands. */
active proctype finder() {
    byte lane, position, cell;
end_starved:
    PICK(committed);
    cell = CELL(lane, position);
    if
    :: IS_BAD(ID(lane, position)) && position >= low[lane] ->
        d_step {
            reported[ID(lane, position)] = reported[ID(lane, position)] || !IS_MARKED(cell);
            notes[cell] = rows[cell]
        }
#ifndef LATE_MARK_STAYS
        if
        :: position < low[lane] ->
            notes[cell] = 0;
            d_step { reported[rows[cell]] = true } /* it scans whichever row is there now */
        :: else
        fi
#endif
    :: else
    fi
}

active proctype every_bad_row_is_reported() {
    byte lane, position;
    timeout;
end_empty:
    PICK(committed);
    assert(!IS_BAD(ID(lane, position)) || reported[ID(lane, position)])
}
#else
/* The rows' own check covers the window between reading a note and rereading the floor. */
active proctype notes_fit_their_rows() {
    byte lane, position;
end_starved:
    atomic { PICK(noted_end); assert(notes[CELL(lane, position)] == ID(lane, position)) }
}
#endif
#endif
