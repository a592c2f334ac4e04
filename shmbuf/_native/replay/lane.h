/* A lane: a circular log with one writer, whose readers write nothing.
 *
 * Two counters only grow. `claimed` moves before rows are written and `committed` after, so the
 * positions from claimed - capacity up to committed are whole. A reader copies first and asks
 * afterwards: if its copy saw any byte of a later lap, then by [claim] it also sees the claim that
 * came before that byte, which puts its position out of range. A writer that dies leaves `claimed`
 * ahead, and its successor never moves it back, so what it half overwrote stays out of range.
 *
 * A pooled lane has no capacity of its own, and its `claimed` is the floor itself. Whoever is about
 * to reuse its memory raises that, and the same argument holds. The bits above the floor count the
 * times that a writer has cleared up after a dead one, so that a raise which was meant for the dead
 * writer's rows fails. */
#pragma once

#include "../shared.h"

/* Far beyond any run, and low enough for position * lanes to fit an int64 id. */
#define POSITION_LIMIT (UINT64_C(1) << 53)

/* The capacity of a lane whose rows lie in a pool's blocks. */
#define POOLED 0

/* A position together with a count of invalid rows that belongs to it. The writer fills the tally
 * that is not in use and then moves the position, so that no death separates the two. */
struct counter {
    word position;
    struct tally {
        word position, invalid;
    } tallies[2];
};

struct lane {
    _Alignas(CACHE_LINE) struct counter claimed; /* counts the invalid rows that have aged out */
    word finals_floor; /* rows below went when their finals' room was reused */
    word reserving;    /* the bytes by which its writer is growing an elastic buffer */
    word named_end;    /* in a pool, no final and no block of the log names a row from here on */
    _Alignas(CACHE_LINE) struct counter committed; /* counts all invalid rows */
    word invalid_end;                              /* no row from here on is invalid */
    word next_final; /* in an elastic buffer, the block of the log that it appends to */
    word breaks;     /* rows that keep a final though their episode has not ended */
    _Alignas(CACHE_LINE) word scanned_end; /* the guard's: rows below have a verdict */
    word bad_end;                          /* the guard's: no verdict from here on is bad */
    _Alignas(CACHE_LINE) word synced;      /* the sampler's: rows below have a leaf */
};

struct span {
    uint64_t oldest, end;
};

struct lane_counts {
    struct span span;
    uint64_t invalid_gone, invalid_ever;
};

static inline uint64_t oldest_after(uint64_t claimed, uint64_t capacity) {
    if (capacity == POOLED) {
        return claimed % POSITION_LIMIT;
    }
    return claimed > capacity ? claimed - capacity : 0;
}

static inline bool counts_make_sense(const struct lane_counts *counts) {
    struct span span = counts->span;
    return span.end < POSITION_LIMIT &&
           counts->invalid_gone <= MIN(counts->invalid_ever, span.oldest) &&
           counts->invalid_ever - counts->invalid_gone <= span.end - span.oldest;
}

/* The readable positions. These three return false when the counters make no sense. */
bool lane_span(struct lane *lane, uint64_t capacity, struct span *span);
/* For a fixed lane. */
bool lane_count(struct lane *lane, uint64_t capacity, struct lane_counts *counts);
bool lane_committed(struct lane *lane, uint64_t *end, uint64_t *invalid_ever);

/* What was read before this call, at the position returned or later, is whole. */
static inline uint64_t lane_oldest_intact(struct lane *lane, uint64_t capacity) {
    fence_acquire(); /* [claim] */
    return oldest_after(load_relaxed(&lane->claimed.position), capacity);
}

/* For the writer. The counts are the invalid rows that this move adds to each tally. */
void lane_claim(struct lane *lane, uint64_t claimed, uint64_t invalid_evicted);
void lane_commit(struct lane *lane, uint64_t committed, uint64_t invalid_written);

/* For any peer, on a pooled lane. */
void lane_raise_floor(struct lane *lane, uint64_t floor);

/* One attempt at that, which fails if the floor's word has changed since it was `seen`. */
static inline uint64_t lane_floor_word(struct lane *lane) {
    return load_acquire(&lane->claimed.position); /* [take back] */
}
bool lane_try_raise_floor(struct lane *lane, uint64_t seen, uint64_t floor);

/* For a dead writer's successor: brings a floor that is beyond `committed` back to it. No reader
 * has seen the positions in between. Every attempt at a raise that is under way then fails. */
void lane_take_back_floor(struct lane *lane, uint64_t committed);
