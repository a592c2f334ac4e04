/* The fields of a row as Python sees them: their dtypes, their shapes and their nesting. */
#pragma once

#include "python.h"

#define MOST_DIMENSIONS 16

/* A field as NumPy sees it. */
struct form {
    PyArray_Descr *dtype;
    int dimensions;
    npy_intp shape[MOST_DIMENSIONS];
    size_t row_bytes;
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

struct schema {
    struct form *forms;
    size_t field_count;
    struct node *nodes; /* the root first, and each group before its members */
};

/* Both return false with an error set. The form gets a reference to the dtype. */
bool form_parse(struct form *form, PyObject *dtype, PyObject *shape);

/* `nesting` has a (key, members) for each node, and must outlive them. The caller frees `*nodes`.
 */
bool nodes_parse(struct node **nodes, PyObject *nesting, size_t field_count);
