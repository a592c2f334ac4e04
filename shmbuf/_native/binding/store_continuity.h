/* Store's method that tells whether its steps join up. */
#pragma once

#include "store_object.h"

PyObject *store_count_jumps(Store *self, PyObject *unused);
