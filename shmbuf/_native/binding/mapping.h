/* Mapping: an arena in memory, which is its file, or a System V segment with the file over its
 * start. `base` is a multiple of 2 MiB. Every array and endpoint holds a reference to it, and it
 * has no close, so no order of calls leaves a pointer into unmapped memory. */
#pragma once

#include "python.h"

typedef struct Mapping {
    PyObject ob_base;
    char *base;
    size_t size;
    int descriptor;         /* -1 once it is vacated */
    struct Mapping *lender; /* the vacated mapping whose addresses this one uses, if any */
    bool lent;              /* whether another mapping uses this one's addresses */
} Mapping;

extern PyType_Spec mapping_spec;
extern PyTypeObject *mapping_type;

/* The address of `count` items at `offset`, or NULL with an error if they leave the mapping. */
void *mapping_at(Mapping *mapping, size_t offset, size_t count, size_t item_bytes);

/* The same for a named entry in a dict of (offset, size). */
void *mapping_region(Mapping *mapping, PyObject *regions, const char *name, size_t count,
                     size_t item_bytes);
