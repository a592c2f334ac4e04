/* Alias: a range of an arena, mapped a second time at an address of its own. Arrays that view it
 * can be moved to private memory, while the arena's own mapping stays as it is. */
#pragma once

#include "python.h"

extern PyType_Spec alias_spec;
