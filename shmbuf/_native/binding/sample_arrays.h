/* The arrays of a sample: new ones, or the caller's, nested as the fields are. */
#pragma once

#include "store_object.h"

#include "../replay/window.h"

static inline size_t steps_per_row(const struct request *request) {
    return request->length ? request->burn_in + request->length : 1;
}

/* Builds the dict of the columns that are true in `picked`, or of all if that is NULL, and aims the
 * targets at them. `out` is None, or nested dicts. Where those do not hold exactly the arrays that
 * fit, it returns NULL without an error. Only a request for given rows has its ids by now. */
PyObject *sample_fields(Store *self, const struct request *request, const char *picked,
                        PyObject *out, struct target *targets);
