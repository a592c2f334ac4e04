/* The fields of Ring, one process's view of a rollout ring, and of Lease, its hold on one slot. */
#pragma once

#include "endpoint.h"

#include "../ring/mask.h"

struct slot_views;

/* Where a field lies in a slot, and the type of its arrays. */
struct ring_field {
    size_t offset, size;
    PyArray_Descr *dtype;
    PyArray_Dims shape;
    size_t detached; /* how many private copies of it are alive; see slot_views.h */
};

/* The last Timeout that Python gave a read with `timeout=0`. While its cause holds, the next such
 * read gets the same one, without Python's look at all the peers. */
struct empty_poll {
    PyObject *type, *message;    /* NULL before the first */
    uint64_t min_version, stale; /* the message tells of both */
    uint64_t writer;             /* the ticket of one that was alive, or 0 if there was none */
    uint64_t due_ns;
};

typedef struct {
    PyObject ob_base;
    struct endpoint endpoint;
    struct ring ring;
    struct env_layout env_layout;
    size_t field_count;
    struct ring_field *fields; /* with one more, which is the whole slot as bytes */
    PyObject *numbers;         /* each field's place in `fields`, in dicts nested as they are */
    PyObject *spec;
    struct slot_views **views; /* for each slot; NULL before its first lease, and during one */
    PyObject *checks;
    PyTypeObject *slot_type; /* Python's subclass of Lease */
    PyObject *liveness_lock; /* keeps this peer alive to the others, so that its leases stand */
    size_t leases, withheld;
    bool may_withhold;
    bool has_delivered; /* a rollout, even one that its reader then dropped */
    bool lost_write;    /* a slot was filled outside any block, and the next `write` must say so */
    uint64_t writing_due_ns, serial;
    struct empty_poll empty_poll;
} Ring;

/* A lease. It is made before its slot is taken and frees the slot when it is dropped, so that there
 * is no point at which an exception could strand one. */
typedef struct {
    PyObject ob_base;
    Ring *ring;       /* NULL unless the lease runs */
    PyObject *handle; /* keeps the arena open meanwhile */
    struct slot_views *views;
    PyObject *valid; /* NULL unless the rollout was masked */
    struct lease lease;
    bool bad, labelled, entered, settled;
    bool clear; /* zero each field that is not assigned whole */
} Lease;

extern PyTypeObject *ring_type, *lease_type;

static inline bool ring_is_inherited(const Ring *self) {
    return self->endpoint.fork_depth != fork_depth;
}
