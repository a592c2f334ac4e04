/* Words: atomic access from Python. Every access is a full fence, so Python code can take the
 * order of its statements, NumPy's copies among them, to be the order that peers see. */
#pragma once

#include "python.h"

extern PyType_Spec words_spec;
