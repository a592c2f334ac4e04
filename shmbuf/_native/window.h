/* From one row to the steps of its env around it: frame stacks, n-step returns and sequences.
 *
 * Everything here may read rows that are being overwritten. It stays in bounds whatever it reads,
 * and its result counts only if the window's oldest position is still intact afterwards. */
#pragma once

#include "store.h"

/* One lane, as it was when a reader last looked. */
struct view {
    struct span span;
    uint64_t invalid_end, vouched, bad_end;
    size_t oldest_cell;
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
    bool withholding; /* of bad rows */
    bool met_bad;
};

struct pick {
    uint64_t position;
    size_t cell;
    uint32_t lane;
    uint32_t behind, burn_in; /* steps read before it, and how many of those are burn-in */
    uint32_t ahead;           /* steps from it on, itself included */
};

bool view_refresh(struct reading *reading);

/* Whether a sample is the row alone, exactly as it is stored. */
bool request_is_plain(const struct store *store, const struct request *request);

/* Whether the row is valid and not known to be bad. With `scan`, whether it is clean. */
bool row_is_usable(struct reading *reading, size_t lane, uint64_t position, size_t cell, bool scan);

/* Fills in the pick's extent, or returns false if it cannot be sampled. */
bool window_resolve(struct reading *reading, struct pick *pick);

void window_prefetch(const struct reading *reading, const struct pick *pick);
void window_copy(const struct reading *reading, const struct pick *pick, size_t index);

static inline uint64_t window_start(const struct store *store, const struct pick *pick) {
    return pick->position - pick->behind * store->envs;
}

static inline bool window_is_intact(const struct store *store, const struct pick *pick) {
    return window_start(store, pick) >=
           lane_oldest_intact(&store->lanes[pick->lane], store->capacity);
}
