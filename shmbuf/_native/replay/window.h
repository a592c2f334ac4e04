/* From one row to the steps of its env around it: frame stacks, n-step returns and sequences.
 *
 * Everything here may read rows that are being overwritten. It stays in bounds whatever it reads,
 * and its result counts only if the window's oldest position is still intact afterwards. */
#pragma once

#include "../effort.h"
#include "decoder.h"

/* One lane, as it was when a reader last looked. */
struct view {
    struct span span;
    uint64_t invalid_end, scanned_end, bad_end;
    struct row oldest;
    uint64_t intact; /* the oldest position after the copying */
};

struct target {
    char *data;
    ptrdiff_t stride;
};

/* What a reader wants of each row, and where to. */
struct request {
    size_t count, minibatch;
    size_t n_step, length, burn_in; /* length is 0 unless it wants sequences */
    bool whole_episodes;
    double gamma, beta;
    const struct target *targets; /* a sequence's steps are consecutive items */
    char *packed;                 /* if the targets are fields of packed records, the first one */
    int64_t *ids;
    float *weights, *discounts; /* each may be NULL */
    uint8_t *mask;
};

struct reading {
    struct store *store;
    const struct request *request;
    struct view *views;
    struct effort *effort;
    bool withholding; /* of bad rows */
    bool met_bad;
    struct decoder *decoder; /* NULL without compression */
};

struct pick {
    struct row row;
    uint32_t behind, burn_in; /* steps read before it, and how many of those are burn-in */
    uint32_t ahead;           /* steps from it on, itself included */
    bool breaks;              /* the last of those has a break's final */
    bool undecodable;         /* if it is intact too, the log is damaged */
};

bool view_refresh(struct reading *reading);

static inline bool view_has(const struct reading *reading, struct row row) {
    struct span span = reading->views[row.lane].span;
    return row.position >= span.oldest && row.position < span.end;
}

/* Whether a sample is the row alone, exactly as it is stored. */
bool request_is_plain(const struct store *store, const struct request *request);

/* Whether the row is valid and not known to be bad. With `scan`, whether it is clean. */
bool row_is_usable(struct reading *reading, struct row row, bool scan);

/* Fills in the pick's extent, or returns false if it cannot be sampled. */
bool window_resolve(struct reading *reading, struct pick *pick);

enum episode { EPISODE_NONE, EPISODE_WHOLE, EPISODE_UNDECIDED };

/* Whether a whole episode starts at the pick, whose `ahead` is 0 at first and counts its steps.
 * Undecided, because the effort is spent, it can be called again to go on. */
enum episode episode_resolve(struct reading *reading, struct pick *pick);

void window_prefetch(const struct reading *reading, const struct pick *pick);

/* Under quarantine it shortens a window whose sum of rewards overflows. */
void window_copy(const struct reading *reading, struct pick *pick, size_t index);

static inline uint64_t window_start(const struct store *store, const struct pick *pick) {
    return pick->row.position - pick->behind * store->envs;
}

/* Call it after `lane_oldest_intact`. */
static inline bool window_kept_its_final(const struct store *store, const struct pick *pick) {
    return !pick->breaks ||
           owns_break_final(store, row_plus(store, pick->row, (pick->ahead - 1) * store->envs));
}

static inline bool window_is_intact(const struct store *store, const struct pick *pick) {
    return row_is_intact(store, pick->row.lane, window_start(store, pick)) &&
           window_kept_its_final(store, pick);
}
