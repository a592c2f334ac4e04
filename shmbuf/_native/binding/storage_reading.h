/* Storage's methods that read rows as they are stored. See buffers/replay/row_range.py. */
#pragma once

#include "storage_object.h"

PyObject *storage_read_raw(Storage *self, PyObject *args);
PyObject *storage_read_cells(Storage *self, PyObject *args);
PyObject *storage_read_newest(Storage *self, PyObject *args);
PyObject *storage_read_entries(Storage *self, PyObject *args);
