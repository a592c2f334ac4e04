/* A lane: the rows of one writer, numbered by position. It works as a seqlock does, so readers
 * write nothing.
 *
 * Two words only grow. `committed` is the end of the rows, and moves after they are written.
 * `floor` is the oldest intact row. It moves before that row's memory is reused, and any peer may
 * raise it. A reader copies first, and reads the floor afterwards. If its copy saw any byte of a
 * later row, then by [claim] it also sees the floor that was raised before that byte was written.
 * Its row is then below the floor, and it discards the copy.
 *
 * A lane holds its newest `most_rows` at most. Older rows count as gone even while they are intact.
 * That is how a buffer holds exactly its capacity, though memory is reused a block at a time.
 *
 * The high bits of the floor's word count how often a writer has cleaned up after a dead one. So a
 * raise that was meant for the dead writer's rows fails.
 *
 * With a store, `floor` guards only the index, and `cache_floor` guards the rows' bytes in the same
 * way. See cache.h. */
#pragma once

#include "../shared.h"

/* Far beyond any run, and low enough for position * lanes to fit an int64 id. */
#define POSITION_LIMIT (UINT64_C(1) << 53)

/* Where one word names both a position and a lane, the lane has the low bits. */
#define OWNER_LANE_BITS 10

/* A position together with a count of invalid rows that belongs to it. The writer fills the tally
 * that is not in use and then moves the position, so that no death separates the two. */
struct counter {
    word position;
    struct tally {
        word position, invalid;
    } tallies[2];
};

struct lane {
    _Alignas(CACHE_LINE) word floor;
    word early_floor; /* rows below went early, because the log had no room */
    word reserving;   /* the bytes by which its writer is growing the buffer */
    word named_end;   /* no block of the log is recorded as serving a row from here on */
    word cache_floor; /* with a store: rows below are read from disk */
    word written;     /* the flusher's: rows below are on disk, and have their location */
    _Alignas(CACHE_LINE) struct counter committed; /* counts all invalid rows */
    word invalid_end;                              /* no row from here on is invalid */
    word log_block;                                /* the block of the log that it appends to */
    word breaks; /* rows that keep a final though their episode has not ended */
    _Alignas(CACHE_LINE) word scanned_end; /* the guard's: rows below have a verdict */
    word bad_end;                          /* the guard's: no verdict from here on is bad */
    _Alignas(CACHE_LINE) word synced;      /* the sampler's: rows below have a leaf */
    word leaves_end; /* the sampler's: rows below have at least a provisional one */
};

struct span {
    uint64_t oldest, end;
};

struct lane_counts {
    struct span span;
    uint64_t invalid_gone, invalid_ever;
};

static inline uint64_t floor_in(uint64_t floor_word) {
    return floor_word % POSITION_LIMIT;
}

static inline uint64_t oldest_held(uint64_t floor, uint64_t end, uint64_t most_rows) {
    return MAX(floor, end - MIN(end, most_rows));
}

static inline bool counts_make_sense(const struct lane_counts *counts) {
    struct span span = counts->span;
    return span.end < POSITION_LIMIT &&
           counts->invalid_gone <= MIN(counts->invalid_ever, span.oldest) &&
           counts->invalid_ever - counts->invalid_gone <= span.end - span.oldest;
}

/* The positions that it holds. Both return false when the counters make no sense. */
static inline bool lane_span(struct lane *lane, uint64_t most_rows, struct span *span) {
    span->end = load_acquire(&lane->committed.position);   /* [commit] */
    uint64_t floor = floor_in(load_acquire(&lane->floor)); /* [commit] */
    span->oldest = MIN(oldest_held(floor, span->end, most_rows), span->end);
    return span->end < POSITION_LIMIT;
}

bool lane_committed(struct lane *lane, uint64_t *end, uint64_t *invalid_ever);

/* What was read before this call, at the position returned or later, is whole. */
static inline uint64_t lane_oldest_intact(struct lane *lane) {
    fence_acquire(); /* [claim] */
    return floor_in(load_relaxed(&lane->floor));
}

/* The first position that is both whole and among the newest `most_rows`. */
static inline uint64_t lane_oldest_held(struct lane *lane, uint64_t most_rows) {
    return oldest_held(lane_oldest_intact(lane), load_relaxed(&lane->committed.position),
                       most_rows);
}

/* With a store. By [written], the locations of the rows below are whole. */
static inline uint64_t lane_written(struct lane *lane) {
    return load_acquire(&lane->written); /* [written] */
}

/* As `lane_oldest_intact`, for the rows' bytes. The rows below that are held have a location. */
static inline uint64_t lane_oldest_cached(struct lane *lane) {
    fence_acquire();                                   /* [claim] */
    return floor_in(load_acquire(&lane->cache_floor)); /* [written] */
}

/* Rows below are on disk or gone, so their memory may be reused. */
static inline uint64_t lane_evictable_end(struct lane *lane) {
    return MAX(lane_written(lane), floor_in(load_relaxed(&lane->floor)));
}

/* For the writer. */
void lane_commit(struct lane *lane, uint64_t committed, uint64_t invalid_written);

/* For any peer, and either of a lane's floors. */
void lane_raise_floor(word *floor, uint64_t position);

/* One attempt at that, which fails if the floor's word has changed since it was `seen`. */
static inline uint64_t lane_floor_word(word *floor) {
    return load_acquire(floor); /* [take back] */
}
bool lane_try_raise_floor(word *floor, uint64_t seen, uint64_t position);

/* For a dead writer's successor: brings a floor that is beyond `committed` back to it. No reader
 * has seen the positions in between. Every attempt at a raise that is under way then fails. */
void lane_take_back_floor(word *floor, uint64_t committed);
