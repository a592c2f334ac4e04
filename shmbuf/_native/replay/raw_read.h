/* Reading rows as they are, whether or not they could be sampled: for dumps, snapshots and exports.
 * The caller asks afterwards whether they are intact. Rows that are gone already read as zeros,
 * since they may have no memory. */
#pragma once

#include "locate.h"

enum raw_part { RAW_VALUE, RAW_IS_BAD, RAW_FLAGS };

struct raw_rows {
    const struct store *store;
    size_t lane;
    const int64_t *positions;
    size_t count;
    enum raw_part part;
    const struct column *column; /* of RAW_VALUE. A stored-once value that is not there is zero. */
    size_t start, size;          /* the bytes of each value to copy */
    char *to;
};

/* Nothing is reported. CONTENDED if updates kept coming. */
enum outcome raw_read_rows(struct raw_rows *rows);

/* What consecutive rows of a lane have in one of the arrays with an item for each cell. */
struct raw_cells {
    const struct store *store;
    size_t lane;
    uint64_t position;
    size_t count;
    const char *array; /* the rows come with their updates, and leaves as all samplers share them */
    size_t item_bytes;
    size_t start, size; /* the bytes to copy of each item: all, unless there is only one */
    char *to;
};

/* CONTENDED if updates kept coming. */
enum outcome raw_read_cells(struct raw_cells *cells);

/* Copies the pending next values of the step that ends the lane at `end`. STARVED if it has none,
 * and OVERTAKEN if its writer has gone on. `to` may be NULL. */
enum outcome raw_read_pending(const struct store *store, size_t lane, uint64_t end, char *to);

/* Stretches of the log, which has memory for them as long as the lane holds `position`. */
struct raw_spans {
    const struct store *store;
    size_t lane;
    uint64_t position;
    const int64_t *starts, *sizes;
    size_t count;
    size_t skipped, size; /* the bytes to copy, as if the stretches were joined */
    char *to;
};

/* What lies outside the log reads as zeros. */
enum outcome raw_read_spans(struct raw_spans *spans);
