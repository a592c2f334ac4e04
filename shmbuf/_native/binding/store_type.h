/* Store: one process's end of a replay buffer. */
#pragma once

#include "binding.h"

#include "../store.h"

#define MOST_DIMENSIONS 16

/* A column as NumPy sees it. */
struct form {
    PyArray_Descr *dtype;
    int dimensions;
    npy_intp shape[MOST_DIMENSIONS];
    bool stacked;
    /* Memory for large samples. Two, since a loop holds its last batch while it draws the next. */
    PyObject *blocks[2];
};

typedef struct {
    PyObject ob_base;
    struct endpoint endpoint;
    struct store store;
    struct form *forms;
    PyObject *nesting; /* a tuple of (key, column index or nesting) */
    PyObject *checklists;
    size_t sampled_bytes; /* of one step of a sample */
    uint64_t sampling_due_ns;
} Store;

PyObject *store_sample(Store *self, PyObject *const *args, Py_ssize_t count);
PyObject *store_fill(Store *self, PyObject *args);
PyObject *store_fetch(Store *self, PyObject *ids);
PyObject *store_choose_episode(Store *self, PyObject *seed);

/* The data of a C-contiguous vector of that type and length, or NULL. */
void *vector_data(PyObject *object, int type, npy_intp length);

/* The same for float32, and NULL too unless all are finite. */
const float *priority_data(PyObject *object, npy_intp length);
