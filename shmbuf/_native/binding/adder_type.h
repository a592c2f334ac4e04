/* Adder: the base of Replay that gives it `add` and `add_one`, since for a small row a Python frame
 * would cost more than the work. A call that the writer declines goes on, as it came, to Python. */
#pragma once

#include "python.h"

extern PyTypeObject *adder_type;
extern PyType_Spec adder_spec;

/* Decorates Replay.add or Replay.add_one. The method that it returns takes ordinary calls itself,
 * and passes the others on to that function. */
PyObject *py_with_fast_path(PyObject *module, PyObject *function);
