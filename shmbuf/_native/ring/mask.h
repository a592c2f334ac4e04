/* Masking: a reader zeroes the bad envs of a rollout in place, under its lease.
 *
 * Nobody can lease the slot again before it is written afresh, so a reader that dies in mid-zeroing
 * leaves nothing to read. The guard, a dump and a snapshot look without a lease. For them the
 * rollout is withdrawn first, so that they have seen the original or know that they have not. */
#pragma once

#include "ring.h"

/* A field that has the env axis, and is not empty. */
struct env_field {
    size_t offset, env_bytes;
};

struct env_layout {
    size_t envs, field_count;
    struct env_field *fields; /* in order of offset */
};

/* Sets `valid` for each env, and zeroes those that are not. Returns false, and leaves the slot as
 * it is, if a bad value belongs to no env or no env is left. */
bool ring_mask(struct ring *ring, const struct env_layout *layout, const struct lease *lease,
               bool *valid);
