/* Scanning replay rows, by the guard ahead of time or by a reader that cannot wait for it.
 *
 * Only the guard writes verdicts, in order of position, before it moves `scanned_end` past them. A
 * verdict about a later lap can replace one that a reader wants, but only after that lap's claim,
 * which [verdict] then shows to the reader, so that it throws its copy away. */
#pragma once

#include "locate.h"

/* Scans a row, and its final if it ends an episode. A bad row is reported once, unless it was being
 * overwritten. */
bool row_is_clean(struct store *store, struct row row);

/* The same for a stored-once next observation that no verdict covers: a break's final, or a value
 * in the next row that has checks of its own. The lane's rows are committed up to `end`. */
bool next_is_clean(struct store *store, struct row row, uint64_t end);

/* `next_is_clean` for each row of a lane's last step, unless that has aged out. */
void scan_last_step(struct store *store, struct row step);

/* Reports a value that was computed from the row and those before it. */
void report_computed(struct store *store, struct row row, struct finding found);

static inline bool verdict_is_bad(const struct store *store, size_t cell) {
    return __atomic_load_n(&store->verdicts[cell], __ATOMIC_ACQUIRE); /* [verdict] */
}

/* The guard's step: scans up to `most_bytes` of each lane, and counts the rows in `scanned`. */
enum outcome scan_ahead(struct store *store, size_t most_bytes, size_t *scanned);
