/* A replay buffer as one process sees it: private geometry, and pointers into shared memory.
 *
 * A row's position counts the rows that its lane has ever had. Its cell is where it lies, counted
 * over all lanes. Its id is position * lane_count + lane. */
#pragma once

#include "../events.h"
#include "lane.h"
#include "tree.h"

#include <pthread.h>

/* ROW_CUT: it does not follow from the env's previous row.
 * ROW_REPORTED: the one bit that peers other than the writer set.
 * ROW_BREAKS: stored once, it keeps a final because no row follows from it. The writer may learn
 * that, and set the bit, after the row is committed. In a snapshot such a row has ROW_ENDS too,
 * which is how a reader that does not know this bit finds the final.
 * ROW_JUMPS: it is cut because its observation is not the previous row's next one. */
#define ROW_FLAGS(X)                                                                               \
    X(ROW_INVALID, 1)                                                                              \
    X(ROW_CUT, 2)                                                                                  \
    X(ROW_STARTS, 4) X(ROW_ENDS, 8) X(ROW_REPORTED, 16) X(ROW_BREAKS, 32) X(ROW_JUMPS, 64)
enum { ROW_FLAGS(AS_ENUMERATOR) };

/* Marks the owner of a break's final. A writer of release 0.1 reuses such a final without evicting
 * its row, so readers check the owner. */
#define OWNER_BREAKS (UINT64_C(1) << 63)

enum role { ROLE_FIRST, ROLE_LAST, ROLE_REWARD, ROLE_END_FLAG, ROLE_NEXT };

/* See Column in spec/rows.py. */
struct column {
    size_t size, width; /* bytes of one frame, and of one element */
    size_t offset, source;
    size_t frames; /* 1 without a stack */
    enum role role;
    bool in_row, is_float, checked;
};

/* How far this process, as the sampler, has come with one lane's leaves. */
struct leaf_cursor {
    uint64_t goal;   /* the lane's end when the present catch-up began */
    uint64_t end;    /* rows below have a leaf, those from `synced` on a provisional one */
    uint64_t breaks; /* the lane's count when those were given */
};

struct store {
    size_t lane_count, capacity, envs, final_capacity; /* the last three are per lane */
    size_t row_bytes, final_bytes;
    size_t column_count, most_frames;
    struct column *columns;
    bool episodic, pad_with_zeros;
    const struct checklist *row_checks, *final_checks;
    /* The stored-once columns' checks, placed where the next row has their values. */
    const struct checklist *borrowed_checks;
    bool borrowed_checks_differ; /* so a clean next row proves nothing */
    uint64_t buffer_index;

    word *control;
    struct findings *findings;
    struct lane *lanes;
    char *rows, *finals;
    uint8_t *flags, *verdicts;
    uint32_t *final_slots; /* per cell: which of its lane's finals a row that ends has */
    word *final_owners;    /* per final: the position of that row */

    float *first_priorities; /* NULL without priorities; negative where the writer gave none */
    struct tree tree;
    double alpha, epsilon;
    pthread_mutex_t tree_mutex; /* among this process's threads; only one process samples */
    struct leaf_cursor *leaf_cursors;
    size_t leaves_rebuilt;
    int catch_ups_begun; /* and not yet followed by a draw */
    bool catching_up;

    struct search *_Atomic searches[2]; /* unfinished ones, for rows and for episodes */
};

/* A row and where it lies. `offset` counts from the start of its lane's memory. */
struct row {
    uint64_t position;
    size_t cell, offset;
    size_t lane;
};

static inline struct row locate(const struct store *store, size_t lane, uint64_t position) {
    size_t offset = position % store->capacity;
    return (struct row){position, lane * store->capacity + offset, offset, lane};
}

/* The same without a branch or a division, for a position less than a lap after a known row's. */
static inline struct row locate_from(const struct store *store, struct row known,
                                     uint64_t position) {
    size_t offset = known.offset + (position - known.position);
    offset -= offset >= store->capacity ? store->capacity : 0;
    return (struct row){position, known.cell - known.offset + offset, offset, known.lane};
}

/* How many rows lie side by side from this one on. */
static inline size_t contiguous_rows(const struct store *store, struct row row) {
    return store->capacity - row.offset;
}

/* The row `count` positions on. It divides only where the memory is not contiguous. */
static inline struct row row_plus(const struct store *store, struct row row, size_t count) {
    return count < contiguous_rows(store, row)
               ? (struct row){row.position + count, row.cell + count, row.offset + count, row.lane}
               : locate(store, row.lane, row.position + count);
}

/* The same env one step later, or earlier. */
static inline struct row step_after(const struct store *store, struct row row) {
    return row_plus(store, row, store->envs);
}

static inline struct row step_before(const struct store *store, struct row row) {
    size_t envs = store->envs;
    return row.offset >= envs
               ? (struct row){row.position - envs, row.cell - envs, row.offset - envs, row.lane}
               : locate(store, row.lane, row.position - envs);
}

/* The latest row below `end` that lay in the cell. False if none has. */
static inline bool row_in_cell(const struct store *store, size_t cell, uint64_t end,
                               struct row *row) {
    size_t lane = cell / store->capacity, offset = cell - lane * store->capacity;
    if (offset >= end) {
        return false;
    }
    *row = (struct row){end - 1 - (end - 1 - offset) % store->capacity, cell, offset, lane};
    return true;
}

static inline int64_t id_of(const struct store *store, struct row row) {
    return (int64_t)(row.position * store->lane_count + row.lane);
}

static inline struct row row_of_id(const struct store *store, uint64_t id) {
    return locate(store, id % store->lane_count, id / store->lane_count);
}

static inline char *row_at(const struct store *store, size_t cell) {
    return store->rows + cell * store->row_bytes;
}

static inline uint8_t flags_at(const struct store *store, size_t cell) {
    return __atomic_load_n(&store->flags[cell], __ATOMIC_RELAXED);
}

/* Whether all that was read of the row before this call is whole. */
static inline bool row_is_intact(const struct store *store, size_t lane, uint64_t position) {
    return position >= lane_oldest_intact(&store->lanes[lane], store->capacity);
}

static inline bool ends_episode(uint8_t flags) {
    return (flags & (ROW_ENDS | ROW_BREAKS)) == ROW_ENDS;
}

/* Whether a stored-once row's next observation is a final, and not in the row after it. */
static inline bool has_final(uint8_t flags) {
    return flags & (ROW_ENDS | ROW_BREAKS) && !(flags & ROW_INVALID);
}

/* Whether that final may be younger than the row's verdict, or may have been reused. */
static inline bool has_break_final(uint8_t flags) {
    return (flags & (ROW_ENDS | ROW_BREAKS)) == ROW_BREAKS;
}

/* The slot may be torn, which the reader finds out later, but it must not lead outside. */
static inline size_t final_index(const struct store *store, struct row row) {
    size_t slot = __atomic_load_n(&store->final_slots[row.cell], __ATOMIC_RELAXED);
    return row.lane * store->final_capacity + MIN(slot, store->final_capacity - 1);
}

static inline char *final_of(const struct store *store, struct row row) {
    return store->finals + final_index(store, row) * store->final_bytes;
}

/* For a row with ROW_BREAKS alone. Ask before reading the final, and again afterwards. */
static inline bool owns_break_final(const struct store *store, struct row row) {
    return __atomic_load_n(&store->flags[row.cell], __ATOMIC_ACQUIRE) & ROW_BREAKS && /* [break] */
           load_relaxed(&store->final_owners[final_index(store, row)]) ==
               (row.position | OWNER_BREAKS);
}

/* Where the row's value lies. Stored once, that is its final or else the next row, which the caller
 * must know to follow from it. */
static inline const char *value_of(const struct store *store, const struct column *column,
                                   struct row row) {
    if (column->in_row) {
        return row_at(store, row.cell) + column->offset;
    }
    if (has_final(flags_at(store, row.cell))) {
        return final_of(store, row) + column->offset;
    }
    return row_at(store, step_after(store, row).cell) + store->columns[column->source].offset;
}
