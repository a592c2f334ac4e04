/* Reading rows as they are, whether or not they could be sampled: for dumps, snapshots and exports.
 * The caller asks afterwards whether they are intact. Rows that are gone already read as zeros,
 * since they may have no memory. */
#pragma once

#include "storage.h"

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

/* Stretches of one region, which has memory for them as long as the lane holds `position`. */
struct raw_spans {
    const struct store *store;
    size_t lane;
    uint64_t position;
    const char *region;
    size_t region_size;
    const int64_t *starts, *sizes;
    size_t count;
    size_t skipped, size; /* the bytes to copy, as if the stretches were joined */
    char *to;
};

/* What lies outside the region reads as zeros. */
enum outcome raw_read_spans(struct raw_spans *spans);
