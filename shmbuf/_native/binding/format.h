/* What the C takes the shared bytes to be, for the test that holds it against shmbuf/format. */
#pragma once

#include "python.h"

/* Adds the dict FORMAT to the module. */
bool add_format(PyObject *module);
