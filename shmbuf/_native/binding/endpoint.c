#include "endpoint.h"

#include <unistd.h>

#define LEAST_DISK_SECONDS 1.0

unsigned fork_depth;

bool endpoint_open(struct endpoint *endpoint, Mapping *mapping, PyObject *regions) {
    endpoint->mapping = (Mapping *)Py_NewRef((PyObject *)mapping);
    endpoint->fork_depth = fork_depth;
    endpoint->arena_closed = mapping_region(mapping, regions, "arena_closed", 1, sizeof(word));
    return endpoint->arena_closed;
}

void call_release_gil(struct effort *effort) {
    struct call *call = (struct call *)effort;
    call->endpoint->calls++;
    call->thread_state = PyEval_SaveThread();
}

enum outcome call_look_up_from_disk(struct effort *effort) {
    struct call *call = (struct call *)effort;
    uint64_t now = coarse_clock_ns();
    if (!call->disk_began_ns) {
        call->disk_began_ns = now;
        call->next_look_ns = now + LONGEST_SLEEP_NS;
    }
    if (now < call->next_look_ns) {
        return DONE;
    }
    call->next_look_ns = now + LONGEST_SLEEP_NS;
    PyEval_RestoreThread(call->thread_state);
    /* Its handler must not run here, where it could close the endpoint. */
    bool interrupted = PyOS_InterruptOccurred(), closed = call->endpoint->closed;
    if (interrupted) {
        PyErr_SetInterrupt();
    }
    call->thread_state = PyEval_SaveThread();
    if (interrupted || closed) {
        return UNFINISHED;
    }
    return 1e-9 * (double)(now - call->disk_began_ns) > MAX(call->timeout, LEAST_DISK_SECONDS)
               ? DISK_BEHIND
               : DONE;
}

void endpoint_close(struct endpoint *endpoint, bool forked) {
    endpoint->closed = true;
    if (forked || endpoint->fork_depth != fork_depth) {
        endpoint->calls = 0;
    }
    while (endpoint->calls) {
        RUN_WITHOUT_GIL(true, usleep(100));
    }
}

bool endpoint_is_open(const struct endpoint *endpoint) {
    if (!endpoint_is_usable(endpoint)) {
        raise_shmbuf_error("Closed", "this arena was closed; attach again to go on using it");
    }
    return endpoint_is_usable(endpoint);
}
