/* Reading a store's files with no arena. See format/extents.py. */
#pragma once

#include "python.h"

/* (the path of a library that has zlib-ng) -> whether `crc32_of` is set. The others need that. */
PyObject *py_load_crc32(PyObject *module, PyObject *args);

/* (data, salt, segment, envs) -> an int64 array with a row for each entry before the first bad one:
 * its lane, position, rows, offset and bytes in N.rows, and its end in `data`. */
PyObject *py_read_index(PyObject *module, PyObject *args);

/* (data, salt, segment, envs) -> (flags, first priorities, locations) of those entries' rows */
PyObject *py_index_rows(PyObject *module, PyObject *args);

/* (data, salt, lane, segment, offset) -> how many of its first bytes are sound groups */
PyObject *py_sound_groups(PyObject *module, PyObject *args);
