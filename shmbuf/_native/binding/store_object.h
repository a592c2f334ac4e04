/* Store: one process's view of a replay buffer. */
#pragma once

#include "endpoint.h"
#include "schema.h"

#include "../replay/locate.h"

typedef struct {
    PyObject ob_base;
    struct endpoint endpoint;
    struct store store;
    struct form *forms;
    struct node *nodes; /* the root first, and each group before its members */
    PyObject *nesting;  /* owns their keys */
    PyObject *checklists;
    uint64_t sampling_due_ns;
} Store;

extern PyTypeObject *store_type;

/* The bytes of a plain copy that takes as long as moving that many. */
static inline size_t work_of(const struct store *store, size_t bytes) {
    return store->largest_compressed ? 8 * bytes : bytes;
}

static inline PyObject *raise_damaged_lane(void) {
    return raise_shmbuf_error("CorruptSegment",
                              "a lane's counters make no sense: something other than shmbuf has "
                              "written to the arena. Allocate it anew, or restore a snapshot");
}
