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
    size_t sampled_bytes; /* of one step of a sample */
    uint64_t sampling_due_ns;
} Store;

PyObject *store_sample(Store *self, PyObject *const *args, Py_ssize_t count);
PyObject *store_fill(Store *self, PyObject *args);
PyObject *store_fetch(Store *self, PyObject *ids);
PyObject *store_choose_episodes(Store *self, PyObject *args);

/* NEEDS_CONVERSION may come with an error set. */
enum outcome writer_add_rows(PyObject *writer, PyObject *rows, PyObject *valid,
                             PyObject *priorities, PyObject *links, bool single, bool vetted);

/* NumPy has two numbers for each 64-bit integer. Its own test for that crashes on user dtypes. */
static inline bool has_type(PyArrayObject *array, int type) {
    int actual = PyArray_TYPE(array);
    return actual == type || (actual == NPY_LONGLONG && type == NPY_INT64) ||
           (actual == NPY_ULONGLONG && type == NPY_UINT64);
}

/* The data of a C-contiguous vector of that type and length, or NULL. */
void *vector_data(PyObject *object, int type, npy_intp length);

/* The same for float32, and NULL too unless all are finite. */
const float *priority_data(PyObject *object, npy_intp length);
