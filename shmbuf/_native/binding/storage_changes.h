/* What Storage has for checkpoints: taking the changes of its rows, and putting them back. */
#pragma once

#include "storage_object.h"

PyObject *storage_take_changes(Storage *self, PyObject *args);
PyObject *storage_apply_changes(Storage *self, PyObject *changes);
