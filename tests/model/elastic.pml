/* An elastic pool of BLOCKS blocks of one row, with memory for LEAST at first and room for ROOM:
 * grow, elastic_retire, readers_drain and elastic_sweep. pool.pml has the finer steps of a take. */
#include "crashes.pml"

#define NOBODY 0
#define DEAD 9
#define BARE 0
#define RESERVED 99
#define WATCH 8

byte cursor, holder[BLOCKS], owner[BLOCKS], rows[BLOCKS];
bit has_pages[BLOCKS];
byte table[WRITERS * LAST], low[WRITERS], committed[WRITERS];
bit reserving[WRITERS], reading, gave_up_waiting;

#define ID(lane, position) (WRITERS * (position) + (lane) + 1)
#define IS_FREE(block) (holder[block] == NOBODY || holder[block] == DEAD)
#define EVICT(block)                                                                               \
    if                                                                                             \
    :: owner[block] != BARE && owner[block] != RESERVED ->                                         \
        low[(owner[block] - 1) % WRITERS] =                                                        \
            MAX(low[(owner[block] - 1) % WRITERS], (owner[block] - 1) / WRITERS + 1)               \
    :: else                                                                                        \
    fi
#define COUNT(condition) count = 0; for (each : 0 .. BLOCKS - 1) { count = count + (condition) } each = 0
#define DIED(ticket)                                                                               \
    for (each : 0 .. BLOCKS - 1) { holder[each] = (holder[each] == ticket -> DEAD : holder[each]) } \
    each = 0; block = 0; count = 0
/* The lap, which keeps a stopped taker off a young block, matters for the order alone. */
#define LOCK_NEXT(ticket)                                                                          \
    atomic {                                                                                       \
        do                                                                                         \
        :: block = cursor; cursor = (cursor + 1) % BLOCKS;                                         \
           if                                                                                      \
           :: IS_FREE(block) -> holder[block] = ticket; break                                      \
           :: else                                                                                 \
           fi                                                                                      \
        od                                                                                         \
    }

proctype writer(byte lane) {
    byte block, count, each, pending;
successor:
    atomic { DIED(lane + 1); reserving[lane] = 0; pending = 0 }
    if
    :: committed[lane] == LAST -> goto done
    :: else
    fi;
    LOCK_NEXT(lane + 1);
    if
    :: owner[block] == BARE ->
#ifndef LOOK_BEFORE_ANNOUNCING
        STEP(reserving[lane] = 1);
#endif
        pending = reserving[0] * (lane != 0) + reserving[WRITERS - 1] * (lane == 0 && WRITERS > 1);
        d_step { COUNT(has_pages[each]) }
#ifdef LOOK_BEFORE_ANNOUNCING
        STEP(reserving[lane] = 1);
#endif
        if
        :: count + pending < ROOM -> count = 0; pending = 0
        :: else -> d_step { holder[block] = NOBODY; pending = 0 } goto successor
        fi;
#ifdef MARK_BEFORE_RESERVING
        STEP(owner[block] = RESERVED);
#endif
        STEP(has_pages[block] = 1; COUNT(has_pages[each]); assert(count <= ROOM); count = 0);
        STEP(owner[block] = RESERVED; reserving[lane] = 0)
    :: else
    fi;
    STEP(EVICT(block));
    STEP(owner[block] = ID(lane, committed[lane]); table[lane * LAST + committed[lane]] = block);
    STEP(assert(has_pages[block]); rows[block] = ID(lane, committed[lane]));
    STEP(committed[lane]++);
    STEP(holder[block] = NOBODY);
    goto successor;
done:
}

#ifdef SHRINKS
byte shrinks;

proctype watch() {
    byte block, count, each;
successor:
    atomic { DIED(WATCH) }
end_idle:
    atomic { shrinks < SHRINKS -> shrinks++; COUNT(owner[each] != BARE) }
    if
#ifdef NO_MINIMUM
    :: count > 0
    :: count == 0 -> goto successor
#else
    :: count > LEAST
    :: else -> goto successor
#endif
    fi;
retire:
    LOCK_NEXT(WATCH);
    if
    :: owner[block] == BARE -> holder[block] = NOBODY; goto retire
    :: else
    fi;
#ifndef MARK_WITHOUT_EVICTING
    STEP(EVICT(block));
#endif
    STEP(owner[block] = BARE; COUNT(owner[each] != BARE); assert(count >= LEAST); count = 0);
    STEP(holder[block] = NOBODY);
#ifndef NO_WAIT_FOR_READERS
    if
    :: !reading
    :: gave_up_waiting = true
    fi;
#endif
#ifdef PUNCH_WITHOUT_THE_LOCK
    if
    :: owner[block] == BARE -> STEP(has_pages[block] = 0; rows[block] = 0)
    :: else
    fi;
#else
    if
    :: atomic { IS_FREE(block) -> holder[block] = WATCH }
        if
#ifdef PUNCH_WITHOUT_LOOKING_AGAIN
        :: STEP(has_pages[block] = 0; rows[block] = 0)
#else
        :: owner[block] == BARE -> STEP(has_pages[block] = 0; rows[block] = 0)
        :: else
#endif
        fi;
        STEP(holder[block] = NOBODY)
    :: else
    fi;
#endif
    goto successor
}

proctype reader() {
    byte position, block;
    bit whole;
#ifndef ANNOUNCE_AFTER_PICKING
    reading = true;
#endif
    atomic {
        if
        :: low[0] < committed[0] -> position = low[0]
        :: low[0] < committed[0] -> position = committed[0] - 1
        :: else -> goto done
        fi
    }
#ifdef ANNOUNCE_AFTER_PICKING
    reading = true;
#endif
    d_step {
        block = table[position];
        assert(has_pages[block] || gave_up_waiting);
        whole = rows[block] == ID(0, position)
    }
    assert(whole || position < low[0]);
done:
    reading = false
}
#endif

init {
    byte each;
    atomic {
        for (each : 0 .. LEAST - 1) { owner[each] = RESERVED; has_pages[each] = 1 }
        for (each : 0 .. WRITERS - 1) { run writer(each) }
#ifdef SHRINKS
        run watch();
        run reader()
#endif
    }
}
