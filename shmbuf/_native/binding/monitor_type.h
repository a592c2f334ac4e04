/* The MemoryMonitor type. */
#pragma once

#include "python.h"

extern PyType_Spec monitor_spec;
