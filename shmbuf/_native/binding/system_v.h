/* The System V calls that an anonymous arena needs, besides attaching, which is in mapping.c. */
#pragma once

#include "python.h"

PyObject *py_shm_get(PyObject *module, PyObject *args);
PyObject *py_shm_stat(PyObject *module, PyObject *args);
PyObject *py_shm_remove(PyObject *module, PyObject *args);
