/* The arena's log of bad values. Any peer appends to it, and nobody waits for another. */
#pragma once

#include "kernels/scan.h"

#define FINDINGS_KEPT 1024
#define FINDINGS_PER_RECORD 256 /* events for one row or slot; any more are only counted */

#define GUARD_MODES(X) X(GUARD_OFF, 0) X(GUARD_OBSERVE, 1) X(GUARD_QUARANTINE, 2) X(GUARD_HALT, 3)
enum { GUARD_MODES(AS_ENUMERATOR) };

#define FINDINGS_WORDS(X) X(GUARD_MODE, 0) X(HALTED, 1) X(EVENT_COUNT, 8)
enum { FINDINGS_WORDS(AS_ENUMERATOR) };

struct event {
    uint64_t buffer, writer;
    uint64_t position; /* in a lane, or a slot's sequence number */
    struct finding finding;
    uint64_t time_ns; /* since the epoch */
};

#define EVENT_WORDS (sizeof(struct event) / sizeof(uint64_t))

/* One event in the log. The seal is a hash of the event and its number, so an entry that is half
 * written, overwritten, or mixed from two appenders does not pass for one. */
struct entry {
    word event[EVENT_WORDS];
    word seal;
};

struct findings {
    word words[16];
    struct entry first; /* kept for good, since it explains the rest */
    struct entry latest[FINDINGS_KEPT];
};

static inline bool guard_is_on(struct findings *log) {
    return load_relaxed(&log->words[GUARD_MODE]) != GUARD_OFF;
}

static inline bool findings_withhold(struct findings *log) {
    return load_relaxed(&log->words[GUARD_MODE]) >= GUARD_QUARANTINE;
}

static inline bool findings_halted(struct findings *log) {
    return load_relaxed(&log->words[HALTED]);
}

/* Halts the run if the mode asks for it. Call it before marking a finding as reported, so that a
 * death in between cannot lose the halt. */
void findings_halt_if_asked(struct findings *log);

void findings_append(struct findings *log, word *control, struct event about,
                     const struct finding *found, size_t total);

bool findings_read(struct findings *log, uint64_t number, struct event *event);
