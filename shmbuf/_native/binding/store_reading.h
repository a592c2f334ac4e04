/* Store's methods that read rows as they are stored. See buffers/replay/row_range.py. */
#pragma once

#include "store_object.h"

PyObject *store_read_raw(Store *self, PyObject *args);
PyObject *store_read_cells(Store *self, PyObject *args);
PyObject *store_read_newest(Store *self, PyObject *args);
PyObject *store_read_entries(Store *self, PyObject *args);
