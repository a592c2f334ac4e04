/* What `ask` and `gather` share: the handle, a call's times, and waiting.
 *
 * Each is one native call from start to end, so no exception can leave a request behind. It calls
 * the handle's Python methods to join, to look at the peers ten times a second, and to explain
 * errors. Any Python code may close the arena, so shared memory is touched only after a test for
 * that. */
#pragma once

#include "exchange_type.h"

typedef struct {
    PyObject ob_base;
    Exchange *asking, *serving; /* once this handle has a client's place, or its process the turn */
    uint32_t client;
} Exchanger;

/* A call's times. `timeout` is as the caller gave it. */
struct patience {
    PyObject *timeout;
    uint64_t now_ns, end_ns;
    uint64_t look_ns; /* when to see whether anybody is left to end the wait */
};

uint64_t ns_after(uint64_t start_ns, double seconds);

double seconds_left(const struct patience *patience);

/* Python checks whatever is not a plain number of 0 or more. */
bool parse_seconds(Exchanger *self, const char *name, PyObject *given, double *seconds);

bool begin_waiting(Exchanger *self, PyObject *timeout, struct patience *patience);

/* Whether it is time to look at the peers, as it also is when the timeout has ended. */
bool is_time_to_look(struct patience *patience);

PyObject *has_expired(const struct patience *patience);

/* Waits without the GIL for the signal or the condition, and returns the time that it took. */
uint64_t wait_until(Exchange *core, word *signal, uint64_t seen, struct condition condition,
                    struct patience *patience, uint64_t until_ns);

/* After a wait that did not end the call: runs signal handlers, and sets the time right. */
bool may_wait_again(Exchange *core, struct patience *patience);

/* Takes over the result of a call into Python. False if that raised, or the arena is now closed. */
bool may_go_on(Exchange *core, PyObject *result);

/* Whether a call may begin without Python's check of the peers. */
bool goes_straight(Exchange *core, uint64_t *due_ns);

/* Sets a route from what `_join_as_client` or `_join_as_server` returned: a core and a number. */
bool set_route(Exchange **route, PyObject *joined, size_t *number);

/* Puts each keyword's value in `values`, at the index that it has in `names`. */
bool parse_keywords(const char *function, const char *const *names, PyObject *const *args,
                    PyObject *keys, PyObject **values);
