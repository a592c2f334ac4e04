/* Copies between a caller's array, which may have any strides, and a field of a record, where the
 * same elements lie in C order. The two may have different types. */
#pragma once

#include "cast.h"

#define MOST_DIMENSIONS 16

struct array_copy {
    char *data;
    size_t dimensions, shape[MOST_DIMENSIONS];
    ptrdiff_t strides[MOST_DIMENSIONS];
    size_t elements, width;     /* `width` is the bytes of an element */
    size_t offset, field_width; /* of the field */
    enum number field_number;
    const struct cast *cast; /* in the direction of the copy; NULL if the types are the same */
};

/* Starts with no axis, as for a scalar. Then add each axis, the outermost first. */
void array_begin(struct array_copy *array, char *data, size_t width);
void array_add_axis(struct array_copy *array, size_t length, ptrdiff_t stride);

/* Copies the array into the record. It stops, and returns false, at a value that is too large for
 * the field's type. It may use streaming stores. */
bool array_store(const struct array_copy *array, char *record);

/* Whether `count` elements of the field, from `first` on, all fit the array's type. */
bool array_can_load(const struct array_copy *array, const char *record, size_t first, size_t count);

/* Copies those elements into the array. One that is too large for the array's type becomes 0, and
 * the result is then false. */
bool array_load(const struct array_copy *array, const char *record, size_t first, size_t count);
