/* Exposes the C's offsets and constants, for the test that compares them with shmbuf/format. */
#pragma once

#include "python.h"

/* Adds the dict FORMAT to the module. */
bool add_format(PyObject *module);
