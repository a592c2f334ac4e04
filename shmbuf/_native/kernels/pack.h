/* Turning a caller's arrays, one for each column, into packed rows. */
#pragma once

#include "cast.h"
#include "compare.h"

/* How a source is read whose values are not yet as they will be stored. */
struct casting {
    const struct cast *cast; /* NULL if they are */
    ptrdiff_t step;
    size_t elements;
};

/* One column's place in a row. */
struct placement {
    size_t column, offset, size;
    const struct pair *pair; /* if it is the later column of one that packing compares */
};

struct packing {
    size_t row_bytes, block_rows, placement_count;
    struct placement *placements; /* by offset */
    bool gapless;                 /* but for less than a line of padding at the row's end */
    size_t padding;
    /* If it is set, the rows are compared as they are packed, which spares a second pass. */
    const struct comparison *comparison;
    size_t total_rows; /* of the add, if several calls pack it in pieces */
};

/* Takes over `placements`, which come from malloc, and sorts them. */
void packing_init(struct packing *packing, struct placement *placements, size_t count,
                  size_t row_bytes);
void packing_free(struct packing *packing);

/* Writes `count` rows, from the sources' row `first` on, and touches no byte beside them.
 * `castings` has an entry for each source, or is NULL. */
void pack_rows(const struct packing *packing, const struct source *sources,
               const struct casting *castings, size_t first, size_t count, char *to);
