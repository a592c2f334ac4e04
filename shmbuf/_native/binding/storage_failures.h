/* The errors of a replay buffer's native calls. */
#pragma once

#include "storage_object.h"

/* Whether waiting or trying again is of no use after that outcome of a read. */
static inline bool read_has_failed(enum outcome outcome) {
    return outcome == BAD_FILE || outcome == DISK_BEHIND;
}

/* Raises for such an outcome, for NO_MEMORY, or else for damage in the arena. Returns NULL. */
PyObject *raise_failure(Storage *self, enum outcome outcome);
