/* Which rows may start a sequence under `stride`: those whose step in their episode is a multiple.
 *
 * No row stores that step, so it is counted back to the episode's start. Where the start has aged
 * out, or a seam of a restore or an export lies between, the step is unknown, and the row starts no
 * sequence. A lane that holds no start at all, as in a task that never ends, counts from its own
 * first step. */
#pragma once

#include "window.h"

/* Returns what one call remembers of its counting, from malloc. */
struct stride_memory *stride_memory_new(const struct storage *storage);

/* Whether a resolved sequence is one that `stride` and `full` allow. */
bool sequence_suits(struct reading *reading, const struct pick *pick);
