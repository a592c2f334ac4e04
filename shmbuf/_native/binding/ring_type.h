/* The Ring type. */
#pragma once

#include "ring_object.h"

struct request {
    PyObject *handle;
    uint64_t version; /* to write, or the least to read */
    double seconds;
    bool clear;
};

/* Both wait once at most. NULL without an exception means that there was no slot to be had. */
Lease *ring_begin_write(Ring *self, const struct request *request, uint64_t writer_number,
                        bool checked_peers);
Lease *ring_begin_read(Ring *self, const struct request *request);

/* For a read with `timeout=0` that found nothing. Raises its Timeout, unless Python has to look at
 * the peers first. */
void ring_raise_if_still_empty(Ring *self, uint64_t min_version);
