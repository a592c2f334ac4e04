/* From one row to the steps of its env around it: frame stacks, n-step returns and sequences.
 *
 * Everything here may read rows that are being overwritten. It stays in bounds whatever it reads,
 * and its result counts only if the window's oldest position is still intact afterwards. */
#pragma once

#include "../disk/disk_read.h"
#include "../kernels/copy.h"
#include "decoder.h"

/* One lane, as it was when a reader last looked. */
struct view {
    struct span span;
    uint64_t invalid_end, scanned_end, bad_end;
    struct span clean; /* where a valid row is usable without a look at its verdict or its values */
    uint64_t intact;   /* the oldest position after the copying */
};

/* Where a column goes. `data` is NULL if it is not wanted. */
struct target {
    char *data;
    ptrdiff_t stride;
    bool along; /* an item has the values of `n_step` steps side by side, and zeros for padding */
};

/* What a reader wants of each row, and where to. */
struct request {
    size_t count;
    size_t n_step, length, burn_in; /* length is 0 unless it wants sequences */
    size_t stride, threads;         /* 0 counts as 1 */
    bool full, whole_episodes;
    double gamma, beta;
    const struct target *targets; /* a sequence's steps are consecutive items */
    char *packed;                 /* if the targets are fields of packed records, the first one */
    int64_t *ids;
    float *weights, *discounts; /* each may be NULL */
    uint8_t *mask;              /* for sequences, and if any target is `along` */
    int64_t *step_ids;          /* may be NULL */
};

/* Some bytes of a row. */
struct stretch {
    size_t offset, size;
};

static inline void prefetch_stretch(const char *row, struct stretch stretch) {
    if (stretch.size) {
        prefetch_row(row + stretch.offset, stretch.size);
    }
}

struct reading {
    struct storage *storage;
    const struct request *request;
    struct view *views;
    struct effort *effort;
    bool withholding; /* of bad rows */
    bool met_bad;
    bool has_bytes;       /* it may touch rows. With a store, only `disk_read` lets it. */
    uint64_t retirements; /* the buffer's count of them, just before the views were taken */
    size_t threads;
    struct decoder *decoder; /* one for each thread; NULL unless a wanted column is compressed */
    struct stride_memory *stride_memory;
    /* What follows from the wanted columns. */
    struct stretch wanted; /* the part of a row that they lie in; never empty */
    struct stretch of_every_step, of_last_step; /* what an n-step window needs of its later rows */
    size_t work_per_pick;                       /* in bytes of a plain copy */
    bool borrows, mutable;                      /* some are stored once, or can be updated */
    bool by_column;                             /* each is one stored value, or a sum */
};

struct pick {
    struct row row;
    uint32_t behind, burn_in; /* steps read before it, and how many of those are burn-in */
    uint32_t ahead;           /* steps from it on, itself included */
    bool undecodable;         /* if it is intact too, the log is damaged, or memory is short */
    bool contended;           /* updates kept coming, so its mutable values may be torn */
    uint16_t nearby;          /* rows that lie side by side from `bytes` on; 0 until it is placed */
    const char *bytes;
};

/* Caches the addresses of the picks' bytes, since with a store each lookup costs a division. */
static inline void picks_place(const struct storage *storage, struct pick *picks, size_t count) {
    if (storage->scratch) {
        for (struct pick *pick = picks; pick < picks + count; pick++) {
            pick->bytes = row_at(storage, pick->row);
            pick->nearby = 1;
        }
        return;
    }
    const char *rows = storage->rows;
    const size_t row_bytes = storage->row_bytes;
    const struct pool pool = *storage->row_pool;
    const bool has_store = storage->cached;
    for (struct pick *pick = picks; pick < picks + count; pick++) {
        struct row cached =
            has_store ? locate_in(&pool, pick->row.lane, pick->row.position) : pick->row;
        pick->bytes = rows + cached.cell * row_bytes;
        pick->nearby = (uint16_t)MIN(pool.unit_rows - cached.offset, (size_t)UINT16_MAX);
    }
}

/* The bytes of the row that many steps after the pick's. */
static inline const char *pick_step_at(const struct storage *storage, const struct pick *pick,
                                       size_t steps) {
    size_t rows = steps * storage->envs;
    return rows < pick->nearby ? pick->bytes + rows * storage->row_bytes
                               : row_at(storage, row_plus(storage, pick->row, rows));
}

bool view_refresh(struct reading *reading);

static inline bool view_has(const struct reading *reading, struct row row) {
    struct span span = reading->views[row.lane].span;
    return row.position >= span.oldest && row.position < span.end;
}

/* Whether memory may have been given back since the views were taken, as from under a stopped
 * reader. A touch would take its pages again, just when the job is short of them. */
static inline bool view_is_stale(const struct reading *reading) {
    return load_relaxed(&reading->storage->control[RETIREMENTS]) != reading->retirements;
}

static inline bool row_was_retired(const struct reading *reading, struct row row) {
    return view_is_stale(reading) && reading->has_bytes &&
           !steps_are_whole(reading->storage, row, 1);
}

/* Whether a sample is the row alone, exactly as it is stored. */
static inline bool request_is_plain(const struct storage *storage, const struct request *request) {
    return request->n_step == 1 && !request->length && !request->whole_episodes &&
           storage->most_frames == 1 && !storage->final_bytes && !storage->largest_compressed;
}

/* Whether `stride` or `full` rules out rows that could otherwise be sampled. */
static inline bool request_is_choosy(const struct request *request) {
    return request->stride > 1 || request->full;
}

bool row_is_usable_by_its_marks(struct reading *reading, struct row row, bool scan);

/* Whether the row is valid and not known to be bad. With `scan`, whether it is clean. */
static inline bool row_is_usable(struct reading *reading, struct row row, bool scan) {
    const struct view *view = &reading->views[row.lane];
    return (row.position >= view->invalid_end &&
            (!reading->withholding ||
             (row.position >= view->bad_end && row.position < view->scanned_end &&
              !reading->storage->final_bytes))) ||
           row_is_usable_by_its_marks(reading, row, scan);
}

/* Whether judging a window may take reads from disk, which `window_foresee` lets overlap. */
static inline bool may_scan_on_disk(const struct reading *reading) {
    return reading->withholding && !reading->has_bytes && !reading->request->whole_episodes;
}

void window_foresee(const struct reading *reading, struct row row);

/* Fills in the pick's extent, or returns false if it cannot be sampled. */
bool window_resolve_by_steps(struct reading *reading, struct pick *pick);

/* The same for the row itself and the steps before it, whatever follows it. */
bool window_resolve_start(struct reading *reading, struct pick *pick);

/* The extent of a request's windows where nothing cuts them short. */
struct extent {
    const struct storage *storage;
    const uint8_t *flags;
    size_t envs, block_rows;
    size_t before, after; /* the rows whose flags matter */
    uint32_t behind, burn_in, ahead;
};

static inline struct extent extent_of(const struct reading *reading) {
    const struct storage *storage = reading->storage;
    const struct request *request = reading->request;
    size_t behind = storage->most_frames - 1 + request->burn_in;
    size_t ahead = request->length ? request->length : request->n_step;
    return (struct extent){storage,
                           storage->flags,
                           storage->envs,
                           storage->block_rows,
                           behind * storage->envs,
                           (ahead - !storage->final_bytes) * storage->envs,
                           (uint32_t)behind,
                           (uint32_t)request->burn_in,
                           (uint32_t)ahead};
}

/* The fast path: most windows lie inside one episode, and all their rows' flags are 0. If it
 * returns false, the pick may still be usable, and `window_resolve_by_steps` decides. */
static inline bool window_resolve_by_flags(const struct extent *extent, struct span clean,
                                           struct pick *pick) {
    struct row row = pick->row;
    if (row.position < clean.oldest + extent->before || row.position + extent->after >= clean.end) {
        return false;
    }
    bool in_one_block =
        row.offset >= extent->before && row.offset + extent->after < extent->block_rows;
    for (size_t at = 0; at <= extent->before + extent->after; at += extent->envs) {
        size_t cell =
            in_one_block
                ? row.cell - extent->before + at
                : locate(extent->storage, row.lane, row.position - extent->before + at).cell;
        if (__atomic_load_n(extent->flags + cell, __ATOMIC_RELAXED)) {
            return false;
        }
    }
    pick->behind = extent->behind;
    pick->burn_in = extent->burn_in;
    pick->ahead = extent->ahead;
    return true;
}

static inline bool window_resolve(struct reading *reading, struct pick *pick) {
    struct extent extent = extent_of(reading);
    return window_resolve_by_flags(&extent, reading->views[pick->row.lane].clean, pick) ||
           window_resolve_by_steps(reading, pick);
}

enum episode { EPISODE_NONE, EPISODE_WHOLE, EPISODE_UNDECIDED };

/* Whether a whole episode starts at the pick, whose `ahead` is 0 at first and counts its steps.
 * Undecided, because the effort is spent, it can be called again to go on. */
enum episode episode_resolve(struct reading *reading, struct pick *pick);

static inline uint64_t window_start(const struct storage *storage, const struct pick *pick) {
    return pick->row.position - pick->behind * storage->envs;
}

static inline bool window_is_intact(const struct storage *storage, const struct pick *pick) {
    return window_start(storage, pick) >= oldest_readable(storage, pick->row.lane);
}

/* All that copying the pick touches, with the row that lends its last step a next observation. */
struct steps window_steps(const struct reading *reading, const struct pick *pick);
