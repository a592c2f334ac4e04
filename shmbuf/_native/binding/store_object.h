/* Store: one process's view of a replay buffer. */
#pragma once

#include "endpoint.h"

#include "../replay/locate.h"

#define MOST_DIMENSIONS 16

/* A column as NumPy sees it. */
struct form {
    PyArray_Descr *dtype;
    int dimensions;
    npy_intp shape[MOST_DIMENSIONS];
    bool stacked;
    /* Memory for large samples. Two, since a loop holds its last batch while it draws the next. */
    PyObject *blocks[2];
    PyObject *arrays[2]; /* the last small ones, whose making costs as much as filling them */
};

/* A field, or a group of fields. */
struct node {
    PyObject *key;
    Py_ssize_t members; /* 0 for a field */
};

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
