/* Weights: three copies. One holds the newest version, and a publisher writes one of the two spare
 * ones. tests/model/weights.pml checks this protocol.
 *
 * Safety rests on stamps alone. A copy's stamp names its version, and is 0 while the copy is being
 * written. A reader that finds the same stamp before and after copying has read that version whole
 * [restamp], because a committed version's number is never used again. Otherwise it starts again
 * with the newest version. Nobody writes that one, so a reader never waits for a publisher, and can
 * always finish what it has begun in the caller's arrays.
 *
 * Progress rests on pins, which are only advice. A reader pins the copy that it reads, and the
 * publisher takes a spare copy that has no pin. If both have one, it takes the copy whose readers
 * began their calls later. So the reader that began first always finishes, and each reader becomes
 * that one in time. A pin expires unless its reader keeps renewing it, so a stopped or dead reader
 * needs no recovery. */
#pragma once

#include "events.h"
#include "kernels/array_copy.h"

#define WEIGHTS_COPIES 3

struct copy_state {
    _Alignas(CACHE_LINE) word stamp; /* version << 1, plus 1 if it was checked for bad values */
    word pins;                       /* version << PIN_COUNT_BITS, plus the number of pins */
    word since;                      /* the least `since` of those pins */
    word expires_ns;                 /* when the last of them expires */
};

struct weights {
    word *control;
    struct findings *findings;
    struct copy_state *states;
    char *copies;
    size_t copy_bytes;
    const struct checklist *checks;
    uint64_t ticket;
    int probe_descriptor;
};

/* A reader's hold on one copy. It starts as zeros, and serves for all the attempts of one call. */
struct pin {
    size_t copy;
    uint64_t stamp; /* 0 while it holds nothing */
    uint64_t since; /* the version that the call pinned first */
    uint64_t renewed_ns, patience_ns;
};

static inline uint64_t version_of_stamp(uint64_t stamp) {
    return stamp >> 1;
}

/* Moves the pin to the newest version. False if there is none, or the arena is damaged. */
bool pin_newest(const struct weights *weights, struct pin *pin);

/* Keeps the pin from expiring. Returns whether all that was read so far belongs to its version. */
bool pin_renew(const struct weights *weights, struct pin *pin);

void pin_release(const struct weights *weights, struct pin *pin);

struct transfer {
    const struct array_copy *arrays;
    size_t count;
    /* The results. */
    uint64_t version;       /* that was published, or that the arrays now hold; else 0 */
    size_t misfit;          /* with NEEDS_CONVERSION: the array with a value that is too large */
    struct finding finding; /* with ALL_BAD */
};

/* Fills the arrays with the newest version. After ALL_BAD they are untouched. After
 * NEEDS_CONVERSION they are untouched too, unless `version` is set. That version then appeared
 * during the call, and was read with 0 in place of the values that are too large. */
enum outcome weights_read(const struct weights *weights, struct transfer *transfer);

/* Publishes the arrays. STARVED: another publisher has the turn. UNFINISHED: both spare copies are
 * pinned, which stops it only if it should `spare_readers`. */
enum outcome weights_publish(const struct weights *weights, struct transfer *transfer,
                             bool spare_readers);

/* Makes what has been written to that copy the newest version. */
void weights_commit(const struct weights *weights, size_t copy, uint64_t version, bool checked);
