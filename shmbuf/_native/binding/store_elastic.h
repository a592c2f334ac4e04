/* What a Store has only if its buffer is elastic. */
#pragma once

#include "store_object.h"

/* `options` is (least bytes, most bytes, whether the buffers are in the file, whether to ask for
 * huge pages, this peer's ticket or 0). */
bool store_open_elastic(Store *self, Mapping *mapping, PyObject *regions, PyObject *options);

/* () -> (bytes reserved, blocks of rows reserved) */
PyObject *store_reserved(Store *self, PyObject *unused);
