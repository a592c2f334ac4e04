/* Adder: the base of Replay that gives it `add` and `add_one`, since for a small row a Python frame
 * would cost more than the work. A call that the writer declines goes on, as it came, to Python. */
#pragma once

#include "python.h"

extern PyType_Spec adder_spec;
