/* The arrays that a lease hands out, and what becomes of those that outlive it.
 *
 * Each array lies in an alias of its slot (alias.h), and has a capsule as its base. Whatever shares
 * the array's memory keeps that capsule alive, so the capsules tell which fields are still viewed.
 * To *detach* the views is to move those fields to private memory, at the same addresses.
 *
 * The GIL guards all of this, and nothing here releases it. */
#pragma once

#include "ring_object.h"

#include "../memory/alias.h"

struct field_views {
    struct slot_views *views;
    size_t capsules; /* alive, of any lease */
    /* Of the running lease. NumPy gives an array that is derived from a writer's `array` the `root`
     * as its base, which tells it from a variable that holds `array` itself. */
    PyObject *array, *root;
};

/* One slot in this process. Its ring or its lease has a reference, and so has each capsule. */
struct slot_views {
    Ring *ring;
    size_t references;
    struct page_range alias;
    char *data;
    bool leased, detached;
    uintptr_t lease_number;
    size_t lease_capsules; /* alive, of the latest lease */

    /* See withholding.h. */
    bool withheld, overdue;
    struct lease withheld_lease;
    unsigned long thread;

    struct slot_views *next, **link; /* the list of all that map the arena */
    struct private_copy for_child;
    struct field_views fields[]; /* the ring's fields, and then the whole slot */
};

/* Takes a slot's views from the ring for a lease, and maps them if need be. NULL with an error. */
struct slot_views *views_take(Ring *ring, size_t slot, bool writing);

/* The running lease's array for a field, borrowed. NULL with an error. */
PyObject *views_array(struct slot_views *views, size_t field, bool writable);

/* Drops the lease's own references, and turns a writer's arrays read-only. Returns whether an array
 * that is derived from one of those is alive, and so can still write. */
bool views_end_lease(struct slot_views *views);

/* Gives the views back to the ring after a lease, with the lease's reference. */
void views_put_back(struct slot_views *views, size_t slot);

/* Also frees the slot, if it is withheld. False, with nothing changed, without memory for a copy.
 */
bool views_detach(struct slot_views *views);

/* A closed ring detaches its views, so that no array holds the arena's memory. It lets go of its
 * mapping and its liveness lock when its last lease ends. */
void ring_let_go_if_unused(Ring *ring);

/* Says that this thread is about to fork with the GIL. The child then gets only detached views. */
void views_expect_fork(void);
