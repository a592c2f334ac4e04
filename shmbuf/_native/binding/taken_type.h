/* Taken, the native base of what `gather` returns: requests that a server has yet to answer. */
#pragma once

#include "exchange_type.h"

extern PyType_Spec taken_spec;

/* Makes an empty one. `ahead` of a wait, it also makes the arrays that it is likely to need. */
PyObject *new_taken(Exchange *exchange, PyObject *handle, bool ahead);

/* Takes and copies every waiting request. False without an exception means that there was none. */
bool take_requests(PyObject *taken);
