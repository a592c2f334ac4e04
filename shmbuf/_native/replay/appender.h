/* What a lane's writer works with: the rows that it is given, its private state, and its blocks. */
#pragma once

#include "../kernels/pack.h"
#include "blocks.h"
#include "elastic.h"
#include "encoder.h"

struct addition {
    size_t count; /* a multiple of the envs */
    const struct source *sources;
    const struct casting *castings; /* or NULL; only for columns that are only packed */
    const uint8_t *valid;           /* or NULL */
    /* Or NULL; with links, a negative one means that none was given. */
    const float *priorities;
    const uint8_t *links; /* or NULL: see links.h */
    uint64_t author;      /* differs between handles that may be stepping different envs */
};

/* The part of an addition that is claimed, written and committed in one go. It is contiguous. */
struct piece {
    size_t first, count; /* in the addition */
    struct row start;
    size_t invalid;
    size_t finals, breaks; /* those of its rows, and how many of them are for a break */
    size_t late_breaks;    /* rows of the step before it that now need a final */
};

/* Where a row has its cell and, with a store, its bytes. */
struct places {
    struct row_place indexed, cached;
};

/* The private state of a lane's writer. One thread uses it at a time. */
struct appender {
    struct grower grower;
    size_t piece_rows;
    struct packing packing;
    struct places next;  /* where the last piece ended */
    bool cut;            /* the next step does not follow from the last */
    bool failed;         /* this or an earlier writer may have taken a block and not used it */
    uint8_t *flags;      /* of the piece being written */
    uint8_t *last_flags; /* of the last step, whose cells may be another lane's by now */
    uint64_t author;     /* of the last step */
    struct comparison comparison;
    uint8_t *last_breaks; /* stored once: which of the last step's rows turn out to need a final */
    /* With compression: the piece's references by column, and sources that have those in place of
     * the values. */
    struct encoder encoder;
    uint64_t *references;
    struct source *sources;
};

/* Whether an add only copies that column into the rows, and never compares, compresses or tests
 * it. */
bool is_only_packed(const struct storage *storage, size_t column);

/* `limits` may be NULL, unless the buffer can grow. */
bool appender_init(struct appender *appender, struct storage *storage, size_t lane, uint64_t ticket,
                   struct limit_reader *limits);
void appender_free(struct appender *appender);

/* Whether the continuity check must read the caller's arrays before the rows are packed. Stored
 * once, its result decides which finals the piece needs. And a compressed value is not in the
 * packed row, so packing cannot compare it. */
static inline bool compares_before_packing(const struct storage *storage) {
    return storage->final_bytes || storage->largest_compressed;
}

static inline const char *value_at(const struct addition *addition, size_t column, size_t row) {
    return source_row(&addition->sources[column], row);
}

/* The next observation of the addition's row `index`. Without an addition, `index` is an env, and
 * this is the next observation of that env's last committed row. */
static inline const char *next_value(const struct pair *pair, const struct addition *addition,
                                     size_t index) {
    return addition ? value_at(addition, pair->later, index) : pair->expected + index * pair->size;
}

static inline uint64_t *references_of(const struct appender *appender, size_t column) {
    return appender->references + column * appender->piece_rows;
}

static inline struct places places_of(const struct storage *storage, size_t lane,
                                      uint64_t position) {
    return (struct places){place_in(&storage->block_pool, lane, position),
                           place_in(storage->row_pool, lane, position)};
}

/* The next three lock and unlock a row's block in each pool that the buffer has. */
static inline bool resume_blocks(const struct storage *storage, uint64_t ticket,
                                 const struct places *places) {
    if (!block_resume(&storage->block_pool, ticket, &places->indexed)) {
        return false;
    }
    if (storage->cached && !block_resume(&storage->cache_pool, ticket, &places->cached)) {
        block_unlock(&storage->block_pool, &places->indexed);
        return false;
    }
    return true;
}

static inline enum outcome hold_blocks(struct storage *storage, struct appender *appender) {
    const struct taker *taker = &appender->grower.taker;
    struct places *next = &appender->next;
    enum outcome outcome =
        block_hold(storage, &storage->block_pool, taker, &next->indexed, appender->failed);
    if (outcome == DONE && storage->cached) {
        CRASH_POINT("block.index_held");
        outcome = block_hold(storage, &storage->cache_pool, taker, &next->cached, appender->failed);
        if (outcome != DONE) {
            block_unlock(&storage->block_pool, &next->indexed);
        }
    }
    return outcome;
}

static inline void unlock_blocks(const struct storage *storage, const struct places *places) {
    if (storage->cached) {
        block_unlock(&storage->cache_pool, &places->cached);
        CRASH_POINT("block.cache_unlocked");
    }
    block_unlock(&storage->block_pool, &places->indexed);
}
