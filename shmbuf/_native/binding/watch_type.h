/* MemoryWatch: the owner's native thread over its elastic buffers. */
#pragma once

#include "python.h"

extern PyType_Spec watch_spec;
