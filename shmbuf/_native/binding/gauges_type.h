/* The Gauges type. */
#pragma once

#include "python.h"

#include "../watch/gauges.h"

extern PyType_Spec gauges_spec;
extern PyTypeObject *gauges_type;

/* The object must be of `gauges_type`. The result lasts as long as the object does. */
struct gauges *gauges_of(PyObject *object);
