/* The fields of Ring, one process's view of a rollout ring, and of Lease, its hold on one slot. */
#pragma once

#include "endpoint.h"

#include "../ring_mask.h"

typedef struct {
    PyObject ob_base;
    struct endpoint endpoint;
    struct ring ring;
    struct env_layout env_layout;
    PyObject *checks;
    PyTypeObject *slot_type; /* Python's subclass of Lease */
    PyObject *liveness_lock; /* keeps this peer alive to the others, so that its leases stand */
    size_t leases;
    uint64_t writing_due_ns, serial;
} Ring;

/* A lease. It is made before its slot is taken and frees the slot when it is dropped, so that there
 * is no point at which an exception could strand one. */
typedef struct {
    PyObject ob_base;
    Ring *ring;       /* NULL unless the lease runs */
    PyObject *handle; /* keeps the arena open meanwhile */
    PyObject *fields;
    PyObject *valid; /* NULL unless the rollout was masked */
    struct lease lease;
    bool bad, labelled, entered;
} Lease;

static inline bool ring_is_inherited(const Ring *self) {
    return self->endpoint.fork_depth != fork_depth;
}

/* A closed ring releases its mapping and its liveness lock when its last lease ends. */
static inline void ring_let_go_if_unused(Ring *self) {
    if (self->endpoint.closed && !self->endpoint.calls && !self->leases) {
        Py_CLEAR(self->endpoint.mapping);
        Py_CLEAR(self->liveness_lock);
    }
}
