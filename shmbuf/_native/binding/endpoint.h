/* What Storage and Ring share: whether a call may go ahead, and running it without the GIL. */
#pragma once

#include "mapping.h"

#include "../effort.h"
#include "../futex.h"

/* Incremented in the child at each fork, before any Python code runs there. Python's own fork hooks
 * would be too late: CPython frees the other threads' objects before it calls them, and a lease
 * that is freed there must know that it belongs to the parent. */
extern unsigned fork_depth;

/* One process's native access to one buffer. Only a thread that holds the GIL touches it. */
struct endpoint {
    Mapping *mapping; /* dropped on closing, so that a stale handle holds no memory */
    word *arena_closed;
    bool closed;
    unsigned fork_depth;
    int calls; /* in flight without the GIL */
};

bool endpoint_open(struct endpoint *endpoint, Mapping *mapping, PyObject *regions);

/* A forked child must leave its parent's endpoints alone, even before Python has closed them. */
static inline bool endpoint_is_usable(const struct endpoint *endpoint) {
    return !endpoint->closed && endpoint->fork_depth == fork_depth;
}

/* Whether a call may take the fast path. Python checks the peers ten times a second, and in between
 * calls go straight through. `checked_peers` says that it just has. */
static inline bool endpoint_admits(struct endpoint *endpoint, uint64_t *due_ns,
                                   bool checked_peers) {
    if (!endpoint_is_usable(endpoint)) {
        return false;
    }
    if (checked_peers) {
        *due_ns = coarse_clock_ns() + LONGEST_SLEEP_NS;
        return true;
    }
    return coarse_clock_ns() < *due_ns && !load_relaxed(endpoint->arena_closed);
}

/* Native work on an endpoint, which releases the GIL at once or when its effort turns long. No
 * Python code may run between the test of `closed` and `call_end`: it could close the endpoint. */
struct call {
    struct effort effort;
    struct endpoint *endpoint;
    PyThreadState *thread_state;
    double timeout; /* in seconds, for reading from disk */
    uint64_t disk_began_ns, next_look_ns;
};

void call_release_gil(struct effort *effort);

/* Ends a long read from disk: UNFINISHED for Ctrl-C or a closed endpoint, and DISK_BEHIND for the
 * timeout. Reading is work and not waiting, so it gets a second even if the timeout is shorter. */
enum outcome call_look_up_from_disk(struct effort *effort);

static inline void call_begin(struct call *call, struct endpoint *endpoint, bool without_gil) {
    *call =
        (struct call){.effort = {.on_long = call_release_gil, .on_disk = call_look_up_from_disk},
                      .endpoint = endpoint,
                      .timeout = INFINITY};
    if (without_gil) {
        effort_turns_long(&call->effort);
    }
}

static inline void call_end(struct call *call) {
    if (call->thread_state) {
        PyEval_RestoreThread(call->thread_state);
        call->endpoint->calls--;
    }
}

/* Runs a statement as a `struct call`, which it can refer to as `call`. */
#define RUN_ENDPOINT(endpoint, without_gil, statement)                                             \
    do {                                                                                           \
        struct call call;                                                                          \
        call_begin(&call, endpoint, without_gil);                                                  \
        statement;                                                                                 \
        call_end(&call);                                                                           \
    } while (0)

/* Refuses new calls and waits for those in flight. A forked child has none to wait for. */
void endpoint_close(struct endpoint *endpoint, bool forked);

/* Returns false, and raises shmbuf.Closed, if the endpoint is closed. */
bool endpoint_is_open(const struct endpoint *endpoint);
