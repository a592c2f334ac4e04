/* Whether the rows that a buffer holds form trajectories, so that windows over them make sense.
 *
 * The answer comes from the rows' flags alone. So it is the same in every process and after a
 * restore, and it changes as rows age out. */
#pragma once

#include "window.h"

/* Among rows that should follow from their env's previous row, how many do not. */
struct jump_count {
    uint64_t jumps, steps;
};

/* Whether over half of at least 64 steps jump. Only then is `count` sure to be set. In a large
 * buffer it is an estimate. Call it within a read, with fresh views. */
bool mostly_jumps(const struct reading *reading, struct jump_count *count);

/* Whether the request joins steps, in a buffer that checks them and has mostly jumps. */
bool windows_are_disjoint(const struct reading *reading);
