/* Setting up a Storage from the description of its buffer. */
#pragma once

#include "storage_object.h"

/* Takes the constructor's arguments, checks them, and finds the buffer's regions. False with an
 * error set. */
bool storage_parse(Storage *self, PyObject *args, PyObject *keywords);
