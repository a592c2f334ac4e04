/* Storage's methods that change rows after they were added: priorities and mutable fields. */
#pragma once

#include "storage_object.h"

bool storage_open_priorities(Storage *self, Mapping *mapping, PyObject *regions, PyObject *options);
bool storage_open_updates(Storage *self, Mapping *mapping, PyObject *regions, PyObject *options);

PyObject *storage_become_sampler(Storage *self, PyObject *sampler);
PyObject *storage_update_priorities(Storage *self, PyObject *const *args, Py_ssize_t count);
PyObject *storage_update(Storage *self, PyObject *args);
