/* The Ring type. */
#pragma once

#include "python.h"

extern PyType_Spec ring_spec;
