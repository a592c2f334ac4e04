#include "store_continuity.h"

#include "../replay/continuity.h"

#include <stdlib.h>

struct counting {
    struct reading reading;
    struct jump_count count;
};

static enum outcome count_in_view(void *context) {
    struct counting *counting = context;
    bool most =
        view_refresh(&counting->reading) && mostly_jumps(&counting->reading, &counting->count);
    return most ? DISJOINT : DONE;
}

/* () -> (jumps, steps) if the buffer checks its steps and most of them jump, and otherwise None. */
PyObject *store_count_jumps(Store *self, PyObject *unused) {
    struct store *store = &self->store;
    if (!endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    struct view *views = malloc(store->lane_count * sizeof *views);
    if (!views) {
        return PyErr_NoMemory();
    }
    struct counting counting = {.reading = {.store = store, .views = views}};
    bool most = store->checks_continuity &&
                readers_run(&store->readers, count_in_view, &counting) == DISJOINT;
    free(views);
    return most ? Py_BuildValue("KK", counting.count.jumps, counting.count.steps)
                : Py_NewRef(Py_None);
}
