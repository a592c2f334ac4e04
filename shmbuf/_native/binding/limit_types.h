/* The LimitReader and HeapMeter types. */
#pragma once

#include "python.h"

#include "../memory/limit_reader.h"

extern PyType_Spec limit_reader_spec, heap_meter_spec;
extern PyTypeObject *limit_reader_type, *heap_meter_type;

/* The object must be of `limit_reader_type`. The result lasts as long as the object does. */
struct limit_reader *limit_reader_of(PyObject *object);

/* A list with (id, limit, used, dirty) for each level. What is unknown is -1. */
PyObject *level_list(const struct level *levels, size_t count);

PyObject *py_cushion_bytes(PyObject *module, PyObject *args);
