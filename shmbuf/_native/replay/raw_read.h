/* Reading rows as they are, whether or not they could be sampled: for dumps, snapshots and exports.
 * The caller asks afterwards whether they are held. Rows that are gone already read as zeros,
 * since they may have no memory. */
#pragma once

#include "../disk/growing.h"
#include "../effort.h"
#include "locate.h"

/* buffers/replay/row_range.py has these numbers too. A row comes with its updates. */
enum raw_part { RAW_VALUE, RAW_IS_BAD, RAW_FLAGS, RAW_ROW, RAW_FINAL };

struct raw_rows {
    const struct storage *storage;
    size_t lane;
    const int64_t *positions; /* or NULL for consecutive ones from `position` on */
    uint64_t position;
    size_t count;
    enum raw_part part;
    const struct column *column; /* of RAW_VALUE. A stored-once value that is not there is zero. */
    size_t start, size;          /* the bytes of each to copy; all of a row that has updates */
    char *to;
    struct effort *effort; /* may be NULL */
};

/* Nothing is reported. CONTENDED if updates kept coming. */
enum outcome raw_read_rows(struct raw_rows *rows);

/* What consecutive rows of a lane have in one of the arrays with an item for each cell. */
struct raw_cells {
    const struct storage *storage;
    size_t lane;
    uint64_t position;
    size_t count;
    const char *array; /* leaves come as all samplers share them */
    size_t item_bytes;
    char *to;
};

enum outcome raw_read_cells(struct raw_cells *cells);

/* Copies the pending next values of the step that ends the lane at `end`. STARVED if it has none,
 * and OVERTAKEN if its writer has gone on. `to` may be NULL. */
enum outcome raw_read_pending(const struct storage *storage, size_t lane, uint64_t end, char *to);

/* Copies of consecutive rows of a lane, and of the finals of those that are true in `has_final`. */
struct raw_records {
    const struct storage *storage;
    size_t lane;
    uint64_t position;
    size_t count;
    const bool *has_final;
    char *rows, *finals;
};

/* Copies their compressed values into a log of their own, which the caller must free, and changes
 * their references to count in that. */
enum outcome raw_read_entries(const struct raw_records *records, struct growing *log,
                              struct effort *effort);
