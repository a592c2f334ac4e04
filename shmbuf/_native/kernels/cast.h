/* Copies that change the type of the elements, or close the gaps between them. Each gives the bits
 * that NumPy's cast does. */
#pragma once

#include "../shared.h"

enum number {
    NUMBER_BOOL,
    NUMBER_INT8,
    NUMBER_UINT8,
    NUMBER_INT16,
    NUMBER_UINT16,
    NUMBER_INT32,
    NUMBER_UINT32,
    NUMBER_INT64,
    NUMBER_UINT64,
    NUMBER_FLOAT16,
    NUMBER_BFLOAT16,
    NUMBER_FLOAT32,
    NUMBER_FLOAT64,
    NUMBER_OTHER,
};

/* Rows of elements, which need not be aligned. `stride` and `step` are the bytes between them. */
struct grid {
    const char *data;
    ptrdiff_t stride, step;
    size_t rows, elements;
};

struct cast {
    /* Whether no finite value is out of the new type's range. NULL where none can be. */
    bool (*fits)(const struct grid *from);
    void (*copy)(char *to, size_t to_stride, const struct grid *from);
};

/* NULL for a pair that is rare, or that could lose more than precision. */
const struct cast *cast_between(enum number from, enum number to);
