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
    /* Memory for large arrays. Two, since a loop holds its last batch while it gets the next. */
    PyObject *blocks[2];
    PyObject *arrays[2]; /* small arrays to reuse, since making one costs as much as filling it */
};

/* A field, or a group of fields. */
struct node {
    PyObject *key;
    Py_ssize_t members; /* 0 for a field */
};

/* From here on malloc tends to hand back fresh pages, whose faults cost more than the copy. */
#define BLOCK_REUSE_BYTES ((size_t)64 << 10)

struct schema {
    struct form *forms;
    size_t field_count;
    struct node *nodes; /* the root first, and each group before its members */
};

/* A new array of `size` bytes. A large one takes the memory of an earlier one that nobody views, if
 * that has from `size` to `most` bytes. Memory of other sizes is freed first, unless it is to be
 * kept. */
PyObject *form_new_array(struct form *form, int dimensions, const npy_intp *shape, size_t size,
                         size_t most, bool keep_other_sizes);

/* Keeps a reference to the array, in place of the older of two. */
void keep_last_two(PyObject *last_two[2], PyObject *array);

/* Both return false with an error set. The form gets a reference to the dtype. */
bool form_parse(struct form *form, PyObject *dtype, PyObject *shape);

/* `nesting` has a (key, members) for each node, and must outlive them. The caller frees `*nodes`.
 */
bool nodes_parse(struct node **nodes, PyObject *nesting, size_t field_count);
