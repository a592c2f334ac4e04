/* Choosing rows: uniformly over all lanes, or by priority. Rejection sampling keeps the
 * distribution exact over the rows that can be sampled. */
#pragma once

#include "search.h"

#define MOST_PICKS 256

struct drawing {
    struct reading *reading;
    uint64_t random;
    uint64_t *rows_through; /* per lane: the readable rows in it and in all before it */
    uint64_t rejected;
    struct search *search; /* its candidates are drawn from, once rejection sampling has failed */
};

/* Refreshes the views and draws up to MOST_PICKS rows. With priorities, it also gives their
 * `leaves`. With `resolve` it works out each row's window. Without, each pick is the row alone, and
 * the caller must scan those that have no verdict yet. */
enum outcome draw_picks(struct drawing *drawing, struct pick *picks, float *leaves, size_t count,
                        bool resolve);
