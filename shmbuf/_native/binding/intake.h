/* Finds the data of rows that come in their common forms. What it declines goes to Python, which
 * converts it or explains what is wrong. */
#pragma once

#include "store_object.h"

#include "../replay/append.h"

#define COLUMNS_ON_STACK 32

/* Keeps a column's data alive while the GIL is released. */
struct holding {
    PyObject *array;
    union {
        float narrow;
        double wide;
        int64_t whole;
        bool truth;
    } scalar;
};

struct intake {
    Store *owner;
    bool single;
    npy_intp rows; /* -1 until the first array tells */
    struct source *sources;
    struct holding *holdings;
    size_t taken; /* columns so far; they are numbered in the order that they are met */
    struct source few_sources[COLUMNS_ON_STACK];
    struct holding few_holdings[COLUMNS_ON_STACK];
};

/* Finds the data of each column. False if it declines, or with an error set. `intake_close` follows
 * in either case. */
bool intake_open(struct intake *intake, Store *owner, PyObject *rows, bool single);
void intake_close(struct intake *intake);
