/* Store's methods that read rows, and the arrays that they return. */
#pragma once

#include "store_object.h"

PyObject *store_sample(Store *self, PyObject *const *args, Py_ssize_t count);
PyObject *store_fill(Store *self, PyObject *args);
PyObject *store_fetch(Store *self, PyObject *ids);
PyObject *store_choose_episodes(Store *self, PyObject *args);
PyObject *store_count_jumps(Store *self, PyObject *unused);
