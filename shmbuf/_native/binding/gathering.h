/* A server's call of `gather`. */
#pragma once

#include "exchanger.h"

PyObject *exchanger_gather(Exchanger *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keys);
