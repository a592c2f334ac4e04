/* Scanning replay rows, by the guard ahead of time or by a reader that cannot wait for it.
 *
 * Only the guard writes verdicts, in order of position, before it moves `scanned_end` past them. A
 * verdict about a later lap can replace one that a reader wants, but only after that lap's claim,
 * which [verdict] then shows to the reader, so that it throws its copy away. */
#pragma once

#include "../effort.h"
#include "locate.h"

enum scan_parts {
    SCAN_ROW = 1, /* and its final, if it ends an episode */
    /* A stored-once next observation that no verdict covers: a break's final, or a value in the
     * next row that has checks of its own. */
    SCAN_NEXT = 2,
    SCAN_LENT = 4, /* what the row before takes from it, of which nothing is reported */
};

/* Whether those parts are clean. A bad row is reported once, unless it was being overwritten. The
 * lane's rows are committed up to `end`. */
bool scan_row(struct storage *storage, struct row row, uint64_t end, enum scan_parts parts);

/* The same for a row that may be on disk. If that fails, the effort says so. */
bool read_and_scan_row(struct storage *storage, struct row row, uint64_t end, enum scan_parts parts,
                       struct effort *effort);

/* SCAN_NEXT for each row of a lane's last step, unless that has aged out. */
void scan_last_step(struct storage *storage, struct row step);

/* Reports a value that was computed from the row and those before it. */
void report_computed(struct storage *storage, struct row row, struct finding found);

static inline bool verdict_is_bad(const struct storage *storage, size_t cell) {
    return __atomic_load_n(&storage->verdicts[cell], __ATOMIC_ACQUIRE); /* [verdict] */
}

/* The guard's step: scans up to `most_bytes` of each lane, and counts the rows in `scanned`. In a
 * lane it stops before rows that the disk cannot give, since readers must not trust those. */
enum outcome scan_ahead(struct storage *storage, size_t most_bytes, size_t *scanned);
