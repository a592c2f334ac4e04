/* Shared priorities: shared_leaves_set, shared_leaves_follow and the leaves of a catch-up. One rank
 * sets leaves, and may die and be succeeded. The other draws or, with BOTH_SET, sets one too. There
 * are CELLS rows, and the first cell holds LAST rows in turn. The log has ENTRIES. */
#include "crashes.pml"

#define NO_LEAF 0
#define FIRST_LEAF 1
#define ID(cell) ((cell) == 0 -> lap * CELLS : (cell))
#define IS_HELD(id) (ID((id) % CELLS) == (id))
#define SHARED(id) (stamp[(id) % CELLS] == (id) + 1 -> leaf[(id) % CELLS] : NO_LEAF)

#if defined(LAPS_GO_UNNOTICED)
#define IS_LAPPED false
#elif defined(NO_LOOK_AFTER_FOLLOWING)
#define IS_LAPPED (seen_listed - followed >= ENTRIES)
#else
#define IS_LAPPED (listed - followed >= ENTRIES)
#endif

byte lap;
byte stamp[CELLS], leaf[CELLS]; /* one word for each cell */
byte log[ENTRIES], listed, settled;

/* The leaf of the latest swap for the row that each cell holds. */
byte true_leaf[CELLS];

active proctype writer() {
    do
    :: lap + 1 < LAST -> d_step { lap++; true_leaf[0] = NO_LEAF }
    :: else -> break
    od
}

inline swap_unless_gone(id, value) {
    do
    :: true ->
#ifdef LOOK_BEFORE_READING
        if
        :: !IS_HELD(id) -> break
        :: else
        fi;
#endif
        d_step { seen_stamp = stamp[id % CELLS]; seen_leaf = leaf[id % CELLS] }
#if !defined(LOOK_BEFORE_READING) && !defined(NO_LOOK_AT_THE_FLOOR)
        if
        :: !IS_HELD(id) -> break
        :: else
        fi;
#endif
        atomic {
            if
#ifndef STORE_FOR_SWAP
            :: seen_stamp != stamp[id % CELLS] || seen_leaf != leaf[id % CELLS]
#endif
            :: else ->
                stamp[id % CELLS] = id + 1;
                leaf[id % CELLS] = value;
                true_leaf[id % CELLS] = (IS_HELD(id) -> value : true_leaf[id % CELLS]);
                break
            fi
        }
    od;
    atomic { seen_stamp = 0; seen_leaf = 0 }
}

active proctype setter() {
    byte id, made, seen_stamp, seen_leaf;
successor:
    atomic { id = 0; settled = listed }
    atomic {
        if
        :: made < SETS -> made++
        :: else -> goto done
        fi;
        if
        :: id = ID(0)
        :: id = ID(CELLS - 1)
        fi
    }
#ifdef SWAP_BEFORE_LISTING
    swap_unless_gone(id, FIRST_LEAF + made);
#endif
    STEP(log[listed % ENTRIES] = id);
    STEP(listed++);
#ifndef SWAP_BEFORE_LISTING
    swap_unless_gone(id, FIRST_LEAF + made);
#endif
    STEP(skip);
    goto successor;
done:
}

#ifdef BOTH_SET
/* A late swap must leave the successor's leaf alone. */
active proctype second_setter() {
    byte id, seen_stamp, seen_leaf;
    id = ID(0);
    swap_unless_gone(id, FIRST_LEAF + SETS + 1)
}

active proctype leaves_stay() {
end_watching:
    atomic { SHARED(ID(0)) != true_leaf[0] -> assert(false) }
}
#else
/* `due` has the leaves as they were when a catch-up began. They only grow here, so the tree must
 * then have those or greater, even if their setter has since stopped or died. */
active proctype drawer() {
    byte tree[CELLS], given[CELLS], due[CELLS], due_lap;
    byte followed, seen_settled, seen_listed, at, id, cell, round;
    do
    :: round == ROUNDS -> break
    :: else ->
        d_step {
            round++;
            due_lap = lap;
            for (cell : 0 .. CELLS - 1) { due[cell] = true_leaf[cell] }
            cell = 0
        }
        seen_settled = settled;
        d_step { seen_listed = listed; at = followed }
        do
        :: at < seen_listed && seen_listed - followed < ENTRIES ->
            id = log[at % ENTRIES];
            d_step {
                tree[id % CELLS] =
                    (given[id % CELLS] == id + 1 && SHARED(id) -> SHARED(id) : tree[id % CELLS]);
                at++;
                id = 0
            }
        :: else -> break
        od;
        if
        :: IS_LAPPED ->
            d_step {
                followed = settled;
                for (cell : 0 .. CELLS - 1) { given[cell] = 0 }
                cell = 0
            }
#ifdef FOLLOW_PAST_SETTLED
        :: else -> followed = seen_listed
#else
        :: else -> followed = seen_settled
#endif
        fi;
        d_step { seen_settled = 0; seen_listed = 0; at = 0 }
        do
        :: cell < CELLS ->
            id = ID(cell);
            d_step {
                tree[cell] = (given[cell] == id + 1 -> tree[cell] : MAX(SHARED(id), FIRST_LEAF));
                given[cell] = id + 1;
                assert(tree[cell] >= due[cell] || cell == 0 && lap != due_lap);
                assert(tree[cell] <= MAX(true_leaf[cell], FIRST_LEAF) || !IS_HELD(id));
                due[cell] = 0;
                cell++;
                id = 0
            }
        :: else -> break
        od
    od
}
#endif
