/* Storage: one process's view of a replay buffer. */
#pragma once

#include "endpoint.h"
#include "schema.h"

#include "../replay/locate.h"

typedef struct {
    PyObject ob_base;
    struct endpoint endpoint;
    struct storage storage;
    struct form *forms;
    struct node *nodes; /* the root first, and each group before its members */
    PyObject *nesting;  /* owns their keys */
    PyObject *checklists;
    uint64_t sampling_due_ns;
} Storage;

extern PyTypeObject *storage_type;

/* The bytes of a plain copy that takes as long as moving that many. */
static inline size_t work_of(const struct storage *storage, size_t bytes) {
    return storage->largest_compressed ? 8 * bytes : bytes;
}

static inline PyObject *raise_damaged_lane(void) {
    return raise_shmbuf_error("CorruptSegment",
                              "a lane's counters make no sense: something other than shmbuf has "
                              "written to the arena. Allocate it anew, or restore a snapshot");
}

/* NULL with an error if there is no such lane, or the storage is closed. */
static inline struct lane *lane_at(Storage *self, Py_ssize_t index) {
    if (index < 0 || (size_t)index >= self->storage.lane_count) {
        PyErr_SetString(PyExc_IndexError, "no such lane");
        return NULL;
    }
    return endpoint_is_open(&self->endpoint) ? &self->storage.lanes[index] : NULL;
}
