/* What the Python types share. The protocols one folder up know nothing of Python. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shmbuf_array_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "../effort.h"
#include "../findings.h"
#include "../futex.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Newer Pythons' headers return these without a reference, which a wheel for 3.11 must not. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE

/* Below this a copy is over before another thread could make use of the GIL. */
#define GIL_FREE_BYTES ((size_t)128 << 10)

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

typedef struct {
    PyObject ob_base;
    char *base;
    size_t size;
    int descriptor;
} Mapping;

typedef struct {
    PyObject ob_base;
    struct checklist list;
    size_t extent; /* the bytes of a record that it reads */
} Checklist;

extern PyType_Spec mapping_spec, words_spec, checklist_spec, store_spec, writer_spec, adder_spec,
    ring_spec, lease_spec;
extern PyTypeObject *mapping_type, *checklist_type, *store_type, *writer_type, *lease_type;

/* The address of `count` items at `offset`, or NULL with an error if they leave the mapping. */
void *mapping_at(Mapping *mapping, size_t offset, size_t count, size_t item_bytes);

/* The same for a named entry in a dict of (offset, size). */
void *mapping_region(Mapping *mapping, PyObject *regions, const char *name, size_t count,
                     size_t item_bytes);

void free_instance(PyObject *self);
bool has_arguments(Py_ssize_t given, Py_ssize_t wanted);

/* Grows in the child at each fork, before any Python code runs there. CPython drops the other
 * threads' objects before it calls its own hooks, so those are too late for a lease. */
extern unsigned fork_depth;

/* A process's end of one buffer. Only a thread that holds the GIL touches these. */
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

/* Python looks after the peers ten times a second, and in between calls go straight through.
 * `vetted` says that it just has. */
static inline bool endpoint_admits(struct endpoint *endpoint, uint64_t *due_ns, bool vetted) {
    if (!endpoint_is_usable(endpoint)) {
        return false;
    }
    if (vetted) {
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
};

void call_release_gil(struct effort *effort);

static inline void call_begin(struct call *call, struct endpoint *endpoint, bool without_gil) {
    *call = (struct call){.effort.on_long = call_release_gil, .endpoint = endpoint};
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

/* The statement can name `call`. */
#define RUN_ENDPOINT(endpoint, without_gil, statement)                                             \
    do {                                                                                           \
        struct call call;                                                                          \
        call_begin(&call, endpoint, without_gil);                                                  \
        statement;                                                                                 \
        call_end(&call);                                                                           \
    } while (0)

/* Refuses new calls and waits for those in flight. A forked child has none to wait for. */
void endpoint_close(struct endpoint *endpoint, bool forked);

/* Raises shmbuf.Closed if it is. */
bool endpoint_is_open(const struct endpoint *endpoint);

PyObject *raise_shmbuf_error(const char *name, const char *message);
PyObject *py_read_event(PyObject *module, PyObject *args);
