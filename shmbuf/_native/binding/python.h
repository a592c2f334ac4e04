/* Python's and NumPy's headers, and the helpers that every type here uses. Only this folder knows
 * of Python. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shmbuf_array_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "../shared.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* In newer Pythons' headers these macros add no reference, as the objects are immortal there. The
 * wheel must also run on 3.11, where they are not. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE

/* Below this a copy is over before another thread could make use of the GIL. */
#define GIL_FREE_BYTES ((size_t)128 << 10)

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

/* Defines the PyType_Spec of a type, whose slots are the further arguments. */
#define TYPE_SPEC(spec, name, instance, flags, ...)                                                \
    PyType_Spec spec = {"shmbuf._native." name, sizeof(instance), 0, Py_TPFLAGS_DEFAULT | (flags), \
                        (PyType_Slot[]){__VA_ARGS__, {0}}}

/* Runs a statement, without the GIL if the condition holds. errno is kept. */
#define RUN_WITHOUT_GIL(condition, statement)                                                      \
    do {                                                                                           \
        PyThreadState *thread_state = (condition) ? PyEval_SaveThread() : NULL;                    \
        statement;                                                                                 \
        if (thread_state) {                                                                        \
            PyEval_RestoreThread(thread_state);                                                    \
        }                                                                                          \
    } while (0)

/* Zeroed memory for `count` items, which may be none. NULL with a MemoryError. */
void *new_items(size_t count, size_t item_bytes);

/* Moves an item into a list. If the item is NULL, it drops the list, and sets that to NULL. */
void put_item(PyObject **list, size_t index, PyObject *item);

void free_instance(PyObject *self);
bool has_arguments(Py_ssize_t given, Py_ssize_t wanted);
PyObject *raise_shmbuf_error(const char *name, const char *message);

/* Raises the OSError for errno, naming the system call. */
PyObject *raise_from(const char *system_call);

/* Tests an array's dtype. NumPy has two numbers for each 64-bit integer. Its own test for that
 * crashes on user dtypes. */
static inline bool has_type(PyArrayObject *array, int type) {
    int actual = PyArray_TYPE(array);
    return actual == type || (actual == NPY_LONGLONG && type == NPY_INT64) ||
           (actual == NPY_ULONGLONG && type == NPY_UINT64);
}

/* The data of a C-contiguous vector of that type and length, or NULL. */
void *vector_data(PyObject *object, int type, npy_intp length);

/* The same for float32, and NULL too unless all are finite. */
const float *priority_data(PyObject *object, npy_intp length);
