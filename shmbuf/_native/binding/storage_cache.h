/* The methods of Storage that only a buffer with a store has. See replay/cache.h. */
#pragma once

#include "storage_object.h"

PyObject *storage_enter(Storage *self, PyObject *args);
PyObject *storage_drop_below(Storage *self, PyObject *args);
PyObject *storage_evict_below(Storage *self, PyObject *args);
PyObject *storage_unwritten(Storage *self, PyObject *args);
