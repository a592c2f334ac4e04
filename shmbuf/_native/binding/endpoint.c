#include "endpoint.h"

#include <unistd.h>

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
