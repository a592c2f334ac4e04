/* The methods of Store that only a buffer with a store has. See replay/cache.h. */
#pragma once

#include "store_object.h"

PyObject *store_enter(Store *self, PyObject *args);
PyObject *store_drop_below(Store *self, PyObject *args);
PyObject *store_evict_below(Store *self, PyObject *args);
PyObject *store_unwritten(Store *self, PyObject *args);
