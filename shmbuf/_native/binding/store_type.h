/* The Store type. */
#pragma once

#include "python.h"

extern PyType_Spec store_spec;
extern PyTypeObject *store_type;
