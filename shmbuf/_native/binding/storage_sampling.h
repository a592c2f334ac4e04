/* Storage's methods that read rows, and the arrays that they return. */
#pragma once

#include "storage_object.h"

PyObject *storage_sample(Storage *self, PyObject *const *args, Py_ssize_t count);
PyObject *storage_fill(Storage *self, PyObject *args);
PyObject *storage_fetch(Storage *self, PyObject *ids);
PyObject *storage_choose_episodes(Storage *self, PyObject *args);
PyObject *storage_count_jumps(Storage *self, PyObject *unused);
