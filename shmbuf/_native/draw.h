/* Choosing rows: uniformly over all lanes, or by priority. Rows that cannot be sampled are drawn
 * again, which keeps the distribution exact over the rest. */
#pragma once

#include "window.h"

#define MOST_PICKS 256

struct drawing {
    struct reading *reading;
    uint64_t random;
    uint64_t *rows_through; /* per lane: the readable rows in it and in all before it */
    uint64_t rejected;
    struct candidate *census; /* the rows found usable, once drawing blindly has failed */
    size_t census_size;
};

/* Refreshes the views and makes up to MOST_PICKS picks; with priorities, it gives their `leaves`.
 * Without `resolve` the rows are taken alone, and those not vouched for are still to be scanned. */
enum outcome draw_picks(struct drawing *drawing, struct pick *picks, float *leaves, size_t count,
                        bool resolve);
