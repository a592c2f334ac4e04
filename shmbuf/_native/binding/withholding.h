/* Withholding: a reader keeps its slot from the writers for as long as it still has views of it.
 *
 * That costs no copy, but leaves the ring fewer slots. So the views are detached instead, and the
 * slot is freed, when too many are withheld or somebody may be waiting for this one. */
#pragma once

#include "slot_views.h"

/* Takes over a lease that has ended while its views are alive. The views must be back in the
 * ring. */
void withhold(struct slot_views *views, const struct lease *lease);

enum withheld_by {
    ANY_THREAD,
    THIS_THREAD, /* which cannot drop its views while it waits */
};

/* Frees the oldest slot that this process withholds. Returns false if it freed none. */
bool free_withheld_slot(Ring *ring, enum withheld_by whom);

/* If writers have no room, frees the slots that were withheld at the last call already. */
void free_overdue_slots(Ring *ring);
