/* A replay buffer as one process sees it: private geometry, and pointers into shared memory.
 *
 * A row's position counts the rows that its lane has ever had. Its cell is where it lies, counted
 * over all lanes. Its id is position * lane_count + lane. */
#pragma once

#include "findings.h"
#include "lane.h"
#include "tree.h"

#include <pthread.h>

#define ROW_FLAGS(X)                                                                               \
    X(ROW_INVALID, 1)                                                                              \
    X(ROW_CUT, 2) /* does not follow from the env's previous row */                                \
    X(ROW_STARTS, 4)                                                                               \
    X(ROW_ENDS, 8)                                                                                 \
    X(ROW_REPORTED, 16) /* the one bit that peers other than the writer set */
enum { ROW_FLAGS(AS_ENUMERATOR) };

enum role { ROLE_FIRST, ROLE_LAST, ROLE_REWARD, ROLE_END_FLAG, ROLE_NEXT };

/* See Column in spec/rows.py. */
struct column {
    size_t size, width; /* bytes of one frame, and of one element */
    size_t offset, source;
    size_t frames; /* 1 without a stack */
    enum role role;
    bool in_row, is_float;
};

struct store {
    size_t lane_count, capacity, envs, final_capacity; /* the last three are per lane */
    size_t row_bytes, final_bytes;
    size_t column_count, most_frames;
    struct column *columns;
    bool episodic, pad_with_zeros;
    const struct checklist *row_checks, *final_checks;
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
};

static inline size_t cell_of(const struct store *store, size_t lane, uint64_t position) {
    return lane * store->capacity + position % store->capacity;
}

/* The cell of the same env one step later, or earlier. */
static inline size_t cell_after(const struct store *store, size_t lane, size_t cell) {
    cell += store->envs;
    return cell >= (lane + 1) * store->capacity ? cell - store->capacity : cell;
}

static inline size_t cell_before(const struct store *store, size_t lane, size_t cell) {
    return (cell < lane * store->capacity + store->envs ? cell + store->capacity : cell) -
           store->envs;
}

static inline char *row_at(const struct store *store, size_t cell) {
    return store->rows + cell * store->row_bytes;
}

static inline uint8_t flags_at(const struct store *store, size_t cell) {
    return __atomic_load_n(&store->flags[cell], __ATOMIC_RELAXED);
}

/* The slot may be torn, which the reader finds out later, but it must not lead outside. */
static inline char *final_of(const struct store *store, size_t lane, size_t cell) {
    size_t slot = __atomic_load_n(&store->final_slots[cell], __ATOMIC_RELAXED);
    slot = MIN(slot, store->final_capacity - 1);
    return store->finals + (lane * store->final_capacity + slot) * store->final_bytes;
}
