/* Finds the data of rows that come in any ordinary form, and casts it as buffers/values.py would.
 * What it declines goes to Python, which converts it or explains what is wrong. */
#pragma once

#include "schema.h"

#include "../replay/appender.h"

#define COLUMNS_ON_STACK 32
#define ROOM_ON_STACK 4096

/* Python functions that convert other libraries' containers and arrays. NULL until they are set. */
struct converters {
    PyObject *to_dict;  /* a group's members, or None */
    PyObject *to_array; /* an exact ndarray */
};

/* An array and the memory of its cast, for each column, for `valid` and for the priorities. */
#define MOST_HELD(columns) (2 * ((columns) + 2))

struct intake {
    struct schema schema;
    const struct storage
        *storage; /* that will pack the rows, and can cast them meanwhile; or NULL */
    const struct converters *converters;
    bool single;
    npy_intp rows; /* -1 until the first array tells */
    size_t taken;  /* columns so far; they are numbered in the order that they are met */
    struct source *sources;
    struct casting *castings; /* set only if `any_casting` */
    bool any_casting;
    PyObject **held; /* keeps the data alive while the GIL is released */
    size_t held_count, room_used;
    struct source few_sources[COLUMNS_ON_STACK];
    struct casting few_castings[COLUMNS_ON_STACK];
    PyObject *few_held[MOST_HELD(COLUMNS_ON_STACK)];
    _Alignas(8) char room[ROOM_ON_STACK];
};

/* Finds the data of each column. False if it declines, or with an error set. `intake_close` follows
 * in either case. It may run Python code, and so may the next two. */
bool intake_open(struct intake *intake, struct schema schema, const struct storage *storage,
                 const struct converters *converters, PyObject *rows, bool single);

/* One for each row, from a scalar, a vector or a column. NULL if it declines, or with an error. */
const uint8_t *intake_valid(struct intake *intake, PyObject *value);
const float *intake_priorities(struct intake *intake, PyObject *value);

void intake_close(struct intake *intake);
