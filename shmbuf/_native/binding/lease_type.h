/* The Lease type. */
#pragma once

#include "python.h"

extern PyType_Spec lease_spec;
extern PyTypeObject *lease_type;
