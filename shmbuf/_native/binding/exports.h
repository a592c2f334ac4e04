/* The types that have no header of their own, and the functions that only module.c refers to. */
#pragma once

#include "python.h"

extern PyType_Spec adder_spec, alias_spec, exchanger_spec, flusher_spec, lease_spec, leaser_spec,
    monitor_spec, ring_spec, storage_spec, weights_spec, weights_pin_spec, words_spec;
extern PyTypeObject *adder_type, *weights_type;

/* Decorates Replay.add or Replay.add_one. The method that it returns takes ordinary calls itself,
 * and passes the others on to that function. */
PyObject *py_with_fast_path(PyObject *module, PyObject *function);

/* (path) -> whether LZ4 is loaded, from there or from before */
PyObject *py_load_lz4(PyObject *module, PyObject *args);

/* (entries, values, keys, out) -> whether all could be decoded. `values` and `keys` have, for each
 * row of `out`, the offsets in `entries` of its entry's head and of its key's, or -1 for no key. */
PyObject *py_decode_entries(PyObject *module, PyObject *args);

/* (seen, seconds) -> what to pass next, once any flusher has news or a moment has passed */
PyObject *py_wait_for_flushers(PyObject *module, PyObject *args);

PyObject *py_shm_get(PyObject *module, PyObject *args);
PyObject *py_shm_stat(PyObject *module, PyObject *args);
PyObject *py_shm_remove(PyObject *module, PyObject *args);
