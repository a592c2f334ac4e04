/* Leaser, the native base of a ring's handle: `write` and `read` with no Python frame.
 *
 * A hand-over runs cold after a sleep, when a frame costs a microsecond. Whatever is unusual goes
 * to the subclass's `_write` or `_read`. */
#pragma once

#include "python.h"

extern PyType_Spec leaser_spec;
