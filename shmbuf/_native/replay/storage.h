/* A replay buffer as one process sees it: private geometry, and pointers into shared memory.
 *
 * Every buffer is a pool of blocks of rows, with one log for final observations and compressed
 * values. A lane is a chain of blocks, which it finds through its table.
 *
 * A buffer with a store on disk is `cached`: its rows' bytes lie in a second pool. See cache.h. */
#pragma once

#include "../events.h"
#include "../memory/pages.h"
#include "../memory/readers.h"
#include "../memory/sigbus.h"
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

/* See Column in format/rows.py. */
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
    bool compared; /* by the continuity check; true of all that are stored once */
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

/* What one of several samplers shares. See shared_leaves.h. */
struct sampler {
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
    word used_turn; /* the pool's turn in which a writer last had it ready for rows, plus 1 */
};

static inline struct block *block_in(const struct pool *pool, size_t index) {
    return (struct block *)pool_unit(pool, index);
}

#define LOG_ALIGNMENT 8

struct log_block {
    _Alignas(CACHE_LINE) struct unit unit;
    word used;  /* bytes */
    word first; /* the oldest position that depends on it */
};

/* See Geometry in format/geometry.py. */
struct geometry {
    size_t lane_rows, block_rows, blocks, least_blocks;
    size_t log_block_bytes, log_blocks, least_log_blocks;
    size_t page_bits;
};

/* Stored once, the next values of a lane's newest step, until the following step has them too. A
 * lane has two of these. Its writer fills the one that is not in use before it commits, so that
 * neither its death nor a snapshot can separate a step from its next values. */
struct pending {
    _Alignas(CACHE_LINE) word end;      /* of the lane, with that step; 0 while it is not valid */
    _Alignas(CACHE_LINE) char values[]; /* by column, and then by env */
};

struct storage {
    size_t lane_count, envs;
    size_t block_rows, block_count;
    size_t lane_rows;      /* the most that one lane holds */
    size_t private_blocks; /* that each lane goes round in, or 0 if they share all */
    bool elastic;          /* it may give memory back; without a store, it then drops rows early */
    bool cached;           /* it has a store */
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
    bool borrowed_checks_differ; /* from the row's own, so they must be run too */
    uint64_t buffer_index;
    uint64_t ticket; /* this peer's, or 0 for an observer */

    word *control;
    struct findings *findings;
    struct lane *lanes;
    char *rows;
    uint8_t *flags, *verdicts;

    struct pool block_pool, log_pool;
    struct block *blocks;
    const struct pool *row_pool; /* the one with the rows' bytes and their finals' offsets */

    /* Only with a store. */
    struct pool cache_pool;
    word *locations; /* per cell */
    uint8_t *changed, *changed_updates;
    uint64_t unwritten_bytes; /* the room for them */
    struct disk_files *files;
    const struct scratch *scratch; /* only in the copies that disk_read.h makes */

    char *log, *pending;
    struct log_block *log_blocks;
    size_t log_block_bytes, log_bytes;
    word *final_offsets; /* beside each row's bytes: where in the log its final is */
    const char *nothing; /* a row and a final of zeros, to read in place of memory that is gone */
    uint64_t least_bytes, most_bytes;
    struct backing backing;
    struct readers readers;
    uint64_t retirements_seen; /* by this process as the sampler, plus 1 */

    float *first_priorities; /* NULL without priorities; negative where the writer gave none */
    struct tree tree;        /* the one that this process samples by */
    struct tree first_tree;  /* each sampler's lies `tree_nodes` after the last */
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
    struct sampler *samplers;
    size_t own_sampler, log_entries;
    uint64_t *followed; /* per sampler: how far this process has come in its log */
    word *cleared;      /* per block, in place of the block's own count */

    char *updates, *journals; /* NULL unless a field is mutable */
    size_t update_bytes, journal_bytes, journal_count;

    struct search *_Atomic searches[4]; /* unfinished ones, by `enum search_kind` */
};

/* Call these in turn: the first once `lane_count`, `envs` and `final_bytes` are set, and the second
 * once the regions are. `cache` is NULL without a store. */
void storage_set_geometry(struct storage *storage, const struct geometry *geometry,
                          const struct geometry *cache, bool pooled);
void storage_open_pools(struct storage *storage, int probe_descriptor);

static inline struct tree tree_of_sampler(const struct storage *storage, size_t sampler) {
    struct tree tree = storage->first_tree;
    for (size_t level = 0; level < tree.depth; level++) {
        tree.levels[level] += sampler * storage->tree_nodes;
    }
    return tree;
}
