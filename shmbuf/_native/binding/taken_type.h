/* Taken, the native base of what `gather` returns: requests that a server has yet to answer. */
#pragma once

#include "exchange_type.h"

extern PyType_Spec taken_spec;

/* Takes and copies every waiting request. NULL without an exception means that there was none. */
PyObject *take_requests(Exchange *exchange, PyObject *handle);
