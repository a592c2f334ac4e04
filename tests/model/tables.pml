/* Two lanes that share pages of table entries: tables_make_room and table_entry. A block has one
 * row here, and a page has two entries. pool.pml checks how blocks are taken, so here any block is
 * taken in one step. Lane 0 writes FAST rows and lane 1 SLOW. */
#include "crashes.pml"

#define BLOCKS 2
#define PAGE 2
#define PAGES (BLOCKS / PAGE + 2 * 2)
#ifdef SHORT_DIRECTORIES
#define LISTED 1
#else
#define LISTED 2
#endif
#define NONE 255

byte names[PAGES], entries[PAGES * PAGE], directories[2 * LISTED];
byte low[2], committed[2]; /* `low` is a lane's floor */
byte rows[BLOCKS], held[2] = NONE;

#define ID(lane, position) (2 * (position) + (lane) + 1)
#define LANE_OF(id) (((id) - 1) % 2)
#define POSITION_OF(id) (((id) - 1) / 2)
#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define DIRECTORY(lane, position) directories[(lane) * LISTED + (position) / PAGE % LISTED]
/* A page's name has its lane, and the position after its last row. */
#define NAME ID(_pid, (committed[_pid] / PAGE + 1) * PAGE)

#ifdef FREE_IGNORES_THE_END
#define IS_WRITTEN(name) true
#else
#define IS_WRITTEN(name) (!name || committed[LANE_OF(name)] >= POSITION_OF(name))
#endif
#ifdef FREE_IGNORES_THE_FLOOR
#define IS_GONE(name) true
#else
#define IS_GONE(name) (!name || low[LANE_OF(name)] >= POSITION_OF(name))
#endif
#define IS_FREE(page) (IS_WRITTEN(names[page]) && IS_GONE(names[page]))
#define COUNT(test) (test(0) + test(1) + test(2) + test(3) + test(4))
#define IS_MINE(page) (names[page] == NAME)

active [2] proctype writer() {
    byte page, seen, victim;
    bit free;
successor:
    atomic {
        held[_pid] = NONE; page = 0; seen = 0; free = 0;
        low[_pid] = MIN(low[_pid], committed[_pid]) /* lane_take_back_floor */
    }
    if
    :: committed[_pid] == (_pid -> SLOW : FAST) -> goto done
    :: else
    fi;
    atomic {
        if
        :: held[1 - _pid] != 0 -> held[_pid] = 0
        :: held[1 - _pid] != 1 -> held[_pid] = 1
        fi;
        victim = rows[held[_pid]];
        if
        :: victim -> low[LANE_OF(victim)] = MAX(low[LANE_OF(victim)], POSITION_OF(victim) + 1)
        :: else
        fi;
        rows[held[_pid]] = 0; victim = 0
    }

#ifdef DIRECTORY_IS_TRUSTED
#define HAS_ITS_PAGE (names[DIRECTORY(_pid, committed[_pid])] != 0)
#else
#define HAS_ITS_PAGE IS_MINE(DIRECTORY(_pid, committed[_pid]))
#endif
    if
    :: HAS_ITS_PAGE -> goto enter
    :: else
    fi;
#ifndef DEAD_WRITERS_PAGE_STAYS
    d_step {
        do
        :: page < PAGES && !IS_MINE(page) -> page++
        :: else -> break
        od;
        free = page < PAGES;
        page = (free -> page : held[_pid])
    }
#endif
    do
    :: free -> break
    :: else ->
        d_step { assert(COUNT(IS_FREE)); seen = names[page] }
        free = IS_WRITTEN(seen);
        free = free && IS_GONE(seen);
#ifdef STORE_FOR_SWAP
#define IS_UNCHANGED true
#else
#define IS_UNCHANGED (names[page] == seen)
#endif
        STEP(free = free && IS_UNCHANGED; names[page] = (free -> NAME : names[page]);
             page = (free -> page : (page + 1) % PAGES); seen = 0; assert(COUNT(IS_MINE) <= 1))
    od;
    STEP(entries[page * PAGE] = held[_pid]);
    STEP(entries[page * PAGE + 1] = held[_pid]);
    STEP(DIRECTORY(_pid, committed[_pid]) = page; page = 0; free = 0);

enter:
    /* Reusing a block of the log can evict a row that is not committed yet. */
    if
    :: low[_pid] = committed[_pid] + 1
    :: skip
    fi;
    STEP(assert(IS_MINE(DIRECTORY(_pid, committed[_pid])));
         entries[DIRECTORY(_pid, committed[_pid]) * PAGE + committed[_pid] % PAGE] = held[_pid]);
    STEP(rows[held[_pid]] = ID(_pid, committed[_pid]); committed[_pid]++);
    goto successor;
done:
}

active proctype reader() {
    byte lane, position, at;
    bit whole;
end_starved:
    atomic {
        if
        :: low[0] < committed[0] -> lane = 0
        :: low[1] < committed[1] -> lane = 1
        fi;
        position = low[lane];
        do
        :: position + 1 < committed[lane] -> position++
        :: break
        od
    }
    at = DIRECTORY(lane, position);
    at = entries[at * PAGE + position % PAGE];
    d_step { whole = rows[at] == ID(lane, position); at = 0 }
    assert(position < low[lane] || whole)
}
