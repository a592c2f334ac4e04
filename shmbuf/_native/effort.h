/* Limits the overhead of one call: rejected draws, searches and the upkeep of priorities. Copying
 * the rows that it returns does not count. A call stops at EFFORT_MOST, and a later call goes on
 * from there. In between, Python can check the timeout and handle Ctrl-C.
 *
 * The limit is on operations, each with a nominal cost in nanoseconds, and not on the clock. So a
 * seed gives the same rows however busy the machine is. */
#pragma once

#include "shared.h"

#define EFFORT_LONG 500000
#define EFFORT_MOST 30000000

struct effort {
    uint64_t spent;
    void (*on_long)(struct effort *); /* called once; the binding releases the GIL in it */
    /* Called before each system call on a store's files. Anything but DONE ends the work. */
    enum outcome (*on_disk)(struct effort *);
    enum outcome failure; /* of a read from disk, after which no result of the call counts */
};

static inline void effort_turns_long(struct effort *effort) {
    void (*on_long)(struct effort *) = effort->on_long;
    effort->on_long = NULL;
    if (on_long) {
        on_long(effort);
    }
}

static inline void effort_spend(struct effort *effort, uint64_t cost) {
    if ((effort->spent += cost) > EFFORT_LONG && effort->on_long) {
        effort_turns_long(effort);
    }
}

static inline bool effort_is_spent(const struct effort *effort) {
    return effort->spent >= EFFORT_MOST || effort->failure;
}

/* The disk's time is not counted, so that a seed gives the same rows wherever they lie. */
static inline bool effort_may_use_disk(struct effort *effort) {
    effort_turns_long(effort);
    if (!effort->failure && effort->on_disk) {
        effort->failure = effort->on_disk(effort);
    }
    return !effort->failure;
}
