/* The arrays of a sample: new ones, or the caller's, nested as the fields are. */
#pragma once

#include "storage_object.h"

#include "../replay/window.h"

static inline size_t steps_per_row(const struct request *request) {
    return request->length ? request->burn_in + request->length : 1;
}

/* What a call wants of the columns. Each has a bool for every column. */
struct selection {
    const char *picked; /* NULL for all */
    const char *along;  /* NULL for none */
};

static inline bool is_picked(struct selection selection, size_t column) {
    return !selection.picked || selection.picked[column];
}

static inline bool is_along(struct selection selection, size_t column) {
    return selection.along && selection.along[column];
}

/* Builds the dict of the picked columns, and aims the targets at them. `out` is None, or nested
 * dicts. Where those do not hold exactly the arrays that fit, it returns NULL without an error.
 * Only a request for given rows has its ids by now. */
PyObject *sample_fields(Storage *self, const struct request *request, struct selection selection,
                        PyObject *out, struct target *targets);
