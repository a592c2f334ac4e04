/* What Store has for changing rows after they were added: their priorities and mutable fields. */
#pragma once

#include "store_object.h"

bool store_open_priorities(Store *self, Mapping *mapping, PyObject *regions, PyObject *options);
bool store_open_updates(Store *self, Mapping *mapping, PyObject *regions, PyObject *options);

PyObject *store_become_sampler(Store *self, PyObject *sampler);
PyObject *store_update_priorities(Store *self, PyObject *const *args, Py_ssize_t count);
PyObject *store_update(Store *self, PyObject *args);
