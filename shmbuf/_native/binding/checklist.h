/* Checklist: the tests for one record's fields. Also the reading of logged events. */
#pragma once

#include "python.h"

#include "../kernels/scan.h"

typedef struct {
    PyObject ob_base;
    struct checklist list;
    size_t extent; /* the bytes of a record that it reads */
} Checklist;

extern PyType_Spec checklist_spec;
extern PyTypeObject *checklist_type;

PyObject *py_read_event(PyObject *module, PyObject *args);
