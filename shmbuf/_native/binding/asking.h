/* A client's call of `ask`. */
#pragma once

#include "exchanger.h"

PyObject *exchanger_ask(Exchanger *self, PyObject *const *args, Py_ssize_t count, PyObject *keys);
