/* Loading LZ4, and decoding the entries that a snapshot has. */
#pragma once

#include "python.h"

/* (path) -> whether LZ4 is loaded, from there or from before */
PyObject *py_load_lz4(PyObject *module, PyObject *args);

/* (entries, values, keys, out) -> whether all could be decoded. `values` and `keys` have, for each
 * row of `out`, the offsets in `entries` of its entry's head and of its key's, or -1 for no key. */
PyObject *py_decode_entries(PyObject *module, PyObject *args);
