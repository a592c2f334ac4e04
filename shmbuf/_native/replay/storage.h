/* A replay buffer as one process sees it: private geometry, and pointers into shared memory.
 *
 * A row's position counts the rows that its lane has ever had. Its cell is where it lies, counted
 * over all blocks. Its id is position * lane_count + lane.
 *
 * Every buffer is a pool of blocks of rows, with one log for final observations and compressed
 * values. A lane is a chain of blocks, which it finds through its table. */
#pragma once

#include "../events.h"
#include "../pages.h"
#include "../readers.h"
#include "../sigbus.h"
#include "pool.h"
#include "tree.h"

#include <pthread.h>

/* ROW_CUT: it does not follow from the env's previous row.
 * ROW_REPORTED: the one bit that peers other than the writer set.
 * ROW_BREAKS: stored once, it keeps a final because no row follows from it. The writer may learn
 * that, and set the bit, after the row is committed. In a snapshot such a row has ROW_ENDS too,
 * which is how a reader that does not know this bit finds the final.
 * ROW_JUMPS: it is cut because its observation is not the previous row's next one or, where
 * nothing is compared, because another handle added it. */
#define ROW_FLAGS(X)                                                                               \
    X(ROW_INVALID, 1)                                                                              \
    X(ROW_CUT, 2)                                                                                  \
    X(ROW_STARTS, 4) X(ROW_ENDS, 8) X(ROW_REPORTED, 16) X(ROW_BREAKS, 32) X(ROW_JUMPS, 64)
enum { ROW_FLAGS(AS_ENUMERATOR) };

enum role { ROLE_FIRST, ROLE_LAST, ROLE_REWARD, ROLE_END_FLAG, ROLE_NEXT };

/* See Column in spec/rows.py. */
struct column {
    size_t size, width; /* bytes of one frame, and of one element */
    size_t offset, source;
    size_t frames; /* 1 without a stack */
    enum role role;
    bool in_row, is_float, checked;
    /* If it is compressed, a row or a final has only a reference at `offset`. */
    bool compressed;
    size_t series; /* counts the compressed columns; a final has its source's */
    const struct checklist *value_checks; /* of one value, if it or its source is compressed */
    unsigned check_bit;                   /* where a reference says that those fail */
    bool
        compared; /* with its source in the env's following row; true of all that are stored once */
    bool mutable;
    size_t update_offset; /* among the values of an update's record */
};

/* How far this process, as the sampler, has come with one lane's leaves. */
struct leaf_cursor {
    uint64_t goal;   /* the lane's end when the present catch-up began */
    uint64_t end;    /* rows below have a leaf, those from `synced` on a provisional one */
    uint64_t breaks; /* the lane's count when those were given */
    word synced;     /* in place of the lane's, if there are several samplers */
};

/* No sum of leaves this large overflows a float, at any capacity that fits a machine. */
#define LARGEST_LEAF 1e26f

/* The place of one of several samplers. See shared_leaves.h. */
struct seat {
    _Alignas(CACHE_LINE) word holder;
    word listed, settled; /* the entries of its log, and those whose leaves it has set */
};

/* A row's mutable values. See updates.h. */
struct update_record {
    word stamp; /* the row's id plus 1, and UPDATE_IS_BAD */
    char values[];
};

#define UPDATE_IS_BAD (UINT64_C(1) << 63)
#define UPDATE_JOURNAL_BITS 8

/* What lies beside each cell, if any field is mutable. */
struct update {
    word state; /* a version, above the number plus 1 of a journal that has the record for now */
    struct update_record record;
};

struct journal {
    word holder, target; /* a ticket, and a cell plus 1 */
    struct update_record record;
};

/* A block of rows. Its writer locks it at every add, so it has a cache line to itself. */
struct block {
    _Alignas(CACHE_LINE) struct unit unit;
    word invalid_before; /* the lane's invalid rows below the owner's position */
    /* How often its memory was given back, and how many of those the sampler has cleared up after.
     */
    word retirements, cleared;
};

#define LOG_ALIGNMENT 8

struct log_block {
    _Alignas(CACHE_LINE) struct unit unit;
    word used; /* bytes */
};

/* See Geometry in format/geometry.py. */
struct geometry {
    size_t lane_rows, block_rows, blocks, least_blocks;
    size_t log_block_bytes, log_blocks, least_log_blocks;
};

/* Stored once, the next values of a lane's newest step, until the following step has them too. A
 * lane has two of these. Its writer fills the one that is not in use before it commits, so that
 * neither its death nor a snapshot can separate a step from its next values. */
struct pending {
    _Alignas(CACHE_LINE) word end;      /* of the lane, with that step; 0 while it is not valid */
    _Alignas(CACHE_LINE) char values[]; /* by column, and then by env */
};

struct store {
    size_t lane_count, envs;
    size_t block_rows, block_count;
    uint64_t block_reciprocal; /* UINT64_MAX / block_rows */
    size_t lane_rows;          /* the most that one lane holds */
    size_t private_blocks;     /* that each lane goes round in, or 0 if they share all */
    bool elastic;              /* it may drop rows early, and give their memory back */
    size_t row_bytes, final_bytes;
    size_t plain_row_bytes, plain_final_bytes; /* what they would take uncompressed */
    size_t largest_compressed;                 /* value, in bytes; 0 without compression */
    size_t column_count, most_frames;
    struct column *columns;
    bool episodic, pad_with_zeros;
    bool compares;          /* some column is compared */
    bool checks_continuity; /* windows are refused if most steps jump */
    word recount_jumps_at;  /* see continuity.c */
    const struct checklist *row_checks, *final_checks;
    /* The stored-once columns' checks, placed where the next row has their values. */
    const struct checklist *borrowed_checks;
    bool borrowed_checks_differ; /* so a clean next row proves nothing */
    uint64_t buffer_index;
    uint64_t ticket; /* this peer's, or 0 for an observer */

    word *control;
    struct findings *findings;
    struct lane *lanes;
    char *rows;
    uint8_t *flags, *verdicts;

    struct pool block_pool, log_pool;
    struct block *blocks;
    uint32_t *tables;     /* per lane: the blocks of its chain, in a circle */
    size_t table_entries; /* a power of two, and at least the blocks that a lane can have */

    char *log, *pending;
    struct log_block *log_blocks;
    size_t log_block_bytes, log_bytes;
    word *final_offsets; /* per cell: where in the log its final observation is */
    const char *nothing; /* a row and a final of zeros, to read in place of memory that is gone */
    uint64_t least_bytes, most_bytes;
    struct backing backing;
    struct readers readers;
    uint64_t retirements_seen; /* by this process as the sampler, plus 1 */

    float *first_priorities; /* NULL without priorities; negative where the writer gave none */
    struct tree tree;        /* the one that this process samples by */
    struct tree first_tree;  /* each seat's lies `tree_nodes` after the last */
    size_t tree_nodes, sampler_count;
    double alpha, epsilon;
    pthread_mutex_t tree_mutex;  /* among this process's threads; no other process has its tree */
    struct cleanup tree_cleanup; /* of the thread that holds the mutex */
    struct leaf_cursor *leaf_cursors;
    size_t leaves_rebuilt;
    int catch_ups_begun; /* and not yet followed by a draw */
    bool catching_up, catching_up_to_draw;
    bool is_sampler; /* this process has a sampler's place */

    /* Only with several samplers. */
    word *shared_leaves, *priority_logs;
    struct seat *seats;
    size_t seat, log_entries;
    uint64_t *followed; /* per seat: how far this process has come in its log */
    word *cleared;      /* per block, in place of the block's own count */

    char *updates, *journals; /* NULL unless a field is mutable */
    size_t update_bytes, journal_bytes, journal_count;

    struct search *_Atomic searches[4]; /* unfinished ones, by `enum search_kind` */
};

/* Call these in turn: the first once `lane_count` is set, and the second once the regions are. */
void store_set_geometry(struct store *store, const struct geometry *geometry, bool pooled);
void store_open_pools(struct store *store, int probe_descriptor);

/* A row and where it lies. `offset` counts from the start of its block. */
struct row {
    uint64_t position;
    size_t cell, offset;
    size_t lane;
};

/* A division by block_rows. The estimate is at most 1 short. */
static inline uint64_t block_number(const struct store *store, uint64_t position) {
    uint64_t estimate = (uint64_t)((unsigned __int128)position * store->block_reciprocal >> 64);
    return estimate + (position - estimate * store->block_rows >= store->block_rows);
}

static inline size_t block_of(const struct store *store, struct row row) {
    return block_number(store, row.cell);
}

static inline uint32_t *table_entry(const struct store *store, size_t lane, uint64_t number) {
    return &store->tables[lane * store->table_entries + (number & (store->table_entries - 1))];
}

/* Where the lane does not hold that position, this is some other row's cell. */
static inline struct row locate(const struct store *store, size_t lane, uint64_t position) {
    uint64_t number = block_number(store, position);
    size_t offset = position - number * store->block_rows;
    size_t block = MIN((size_t)__atomic_load_n(table_entry(store, lane, number), __ATOMIC_RELAXED),
                       store->block_count - 1);
    return (struct row){position, block * store->block_rows + offset, offset, lane};
}

/* How many rows lie side by side from this one on. */
static inline size_t contiguous_rows(const struct store *store, struct row row) {
    return store->block_rows - row.offset;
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

/* The row that the cell is for now, which may not be committed yet. False if it is in no lane. */
static inline bool row_in_cell(const struct store *store, size_t cell, struct row *row) {
    size_t block = block_number(store, cell), offset = cell - block * store->block_rows;
    struct owner owner;
    if (block >= store->block_count || !pool_owner(&store->block_pool, block, &owner)) {
        return false;
    }
    *row =
        locate(store, owner.lane, block_number(store, owner.position) * store->block_rows + offset);
    return row->cell == cell;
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
    return position >= lane_oldest_intact(&store->lanes[lane]);
}

/* False once the row has aged out, which can be before its memory is reused. */
static inline bool row_is_held(const struct store *store, size_t lane, uint64_t position) {
    return position >= lane_oldest_held(&store->lanes[lane], store->lane_rows);
}

static inline size_t pending_bytes(const struct store *store) {
    size_t values = store->envs * store->plain_final_bytes;
    return sizeof(struct pending) + (values + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

static inline struct pending *pending_at(const struct store *store, size_t lane, bool second) {
    return (struct pending *)(store->pending + (2 * lane + second) * pending_bytes(store));
}

/* Those of the step that ends at `end`, or NULL if the lane has none. */
static inline struct pending *pending_of(const struct store *store, size_t lane, uint64_t end) {
    for (int second = 0; end && store->final_bytes && second < 2; second++) {
        if (load_acquire(&pending_at(store, lane, second)->end) == end) { /* [pending] */
            return pending_at(store, lane, second);
        }
    }
    return NULL;
}

/* For a writer, between a claim and the copying. No memcpy uses streaming stores for a page. */
static inline void fence_for_large_values(const struct store *store) {
    if (MAX(store->plain_row_bytes, store->plain_final_bytes) > 4096) {
        atomic_thread_fence(memory_order_seq_cst); /* [claim] */
    }
}

static inline bool ends_episode(uint8_t flags) {
    return (flags & (ROW_ENDS | ROW_BREAKS)) == ROW_ENDS;
}

/* Whether a stored-once row's next observation is a final, and not in the row after it. */
static inline bool has_final(uint8_t flags) {
    return flags & (ROW_ENDS | ROW_BREAKS) && !(flags & ROW_INVALID);
}

/* A torn offset must not lead outside the log, or to a page that was given back. */
static inline const char *log_at(const struct store *store, uint64_t offset, size_t size) {
    offset = offset / LOG_ALIGNMENT * LOG_ALIGNMENT;
    size_t block = offset / store->log_block_bytes;
    bool present = offset < store->log_bytes && pool_has_memory(&store->log_pool, block) &&
                   offset + size <= (block + 1) * store->log_block_bytes;
    return present ? store->log + offset : NULL;
}

/* Call it once the row's flags have shown that it has one. */
static inline const char *final_of(const struct store *store, struct row row) {
    fence_acquire(); /* [break] */
    const char *final =
        log_at(store, load_relaxed(&store->final_offsets[row.cell]), store->final_bytes);
    return final ? final : store->nothing;
}

static inline struct tree tree_of_seat(const struct store *store, size_t seat) {
    struct tree tree = store->first_tree;
    for (size_t level = 0; level < tree.depth; level++) {
        tree.levels[level] += seat * store->tree_nodes;
    }
    return tree;
}

static inline struct update *update_at(const struct store *store, size_t cell) {
    return (struct update *)(store->updates + cell * store->update_bytes);
}

static inline struct journal *journal_at(const struct store *store, size_t index) {
    return (struct journal *)(store->journals + index * store->journal_bytes);
}

static inline size_t journal_in(uint64_t state) {
    return state & ((1 << UPDATE_JOURNAL_BITS) - 1);
}

static inline char *record_values(const struct update_record *record) {
    return (char *)record->values;
}

static inline uint64_t update_stamp(const struct store *store, struct row row) {
    return (uint64_t)id_of(store, row) + 1;
}

/* The row's latest update, or NULL if it has its values as added. */
const struct update_record *updated_record(const struct store *store, struct row row);

/* Call these before and after reading mutable values of that many steps of one env. If updates
 * came, read them again. */
uint64_t update_versions(const struct store *store, struct row first, size_t steps);

static inline bool updates_came(const struct store *store, struct row first, size_t steps,
                                uint64_t versions) {
    fence_acquire(); /* [update] */
    return update_versions(store, first, steps) != versions;
}

/* A value or its reference, with the row and the column that it was stored as. */
struct stored {
    const char *at;
    const struct column *column;
    struct row row;
};

static inline struct stored stored_in_row(const struct store *store, const struct column *column,
                                          struct row row) {
    const struct update_record *record = column->mutable ? updated_record(store, row) : NULL;
    return (struct stored){record ? record_values(record) + column->update_offset
                                  : row_at(store, row.cell) + column->offset,
                           column, row};
}

/* Where the row's value lies. Stored once, that is its final or else the next row, which the caller
 * must know to follow from it. Where torn flags have promised one, it may lie in no block. */
static inline struct stored value_of(const struct store *store, const struct column *column,
                                     struct row row) {
    if (column->in_row) {
        return stored_in_row(store, column, row);
    }
    if (has_final(flags_at(store, row.cell))) {
        return (struct stored){final_of(store, row) + column->offset, column, row};
    }
    struct stored next =
        stored_in_row(store, &store->columns[column->source], step_after(store, row));
    if (next.row.offset < store->envs &&
        !pool_has_memory(&store->block_pool, block_of(store, next.row))) {
        next.at = store->nothing + next.column->offset;
    }
    return next;
}
