#include "withholding.h"

#include <pthread.h>

void withhold(struct slot_views *views, const struct lease *lease) {
    Ring *ring = views->ring;
    views->withheld = true;
    views->overdue = false;
    views->withheld_lease = *lease;
    views->thread = (unsigned long)pthread_self();
    ring->withheld++;
    CRASH_POINT("views.withheld");
    /* The oldest go first, so that a view which is kept for good is copied only once. */
    while (views->withheld && (!ring->may_withhold || ring_withholds_too_many(&ring->ring)) &&
           free_withheld_slot(ring, ANY_THREAD)) {
    }
}

bool free_withheld_slot(Ring *ring, enum withheld_by whom) {
    struct slot_views *oldest = NULL;
    for (size_t slot = 0; ring->withheld && slot < ring->ring.slot_count; slot++) {
        struct slot_views *views = ring->views[slot];
        if (views && views->withheld &&
            (whom == ANY_THREAD || views->thread == (unsigned long)pthread_self()) &&
            (!oldest ||
             views->withheld_lease.label.sequence < oldest->withheld_lease.label.sequence)) {
            oldest = views;
        }
    }
    return oldest && views_detach(oldest);
}

void free_overdue_slots(Ring *ring) {
    bool blocked = ring->withheld && !ring_has_room(&ring->ring);
    for (size_t slot = 0; ring->withheld && slot < ring->ring.slot_count; slot++) {
        struct slot_views *views = ring->views[slot];
        if (views && views->withheld) {
            if (blocked && views->overdue) {
                views_detach(views);
            }
            views->overdue = true;
        }
    }
}
