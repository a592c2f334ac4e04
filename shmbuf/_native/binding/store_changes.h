/* What Store has for checkpoints: taking the changes of its rows, and putting them back. */
#pragma once

#include "store_object.h"

PyObject *store_take_changes(Store *self, PyObject *args);
PyObject *store_apply_changes(Store *self, PyObject *changes);
