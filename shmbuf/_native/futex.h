/* A signal: a word that counts changes, with its lowest bit set while anyone may be asleep on it.
 * The notifier clears that bit, so a sleeper that was killed costs one needless wake-up. */
#pragma once

#include "shared.h"

#include <time.h>

/* A peer can die between a change and its wake-up, so nobody sleeps longer than this. */
#define LONGEST_SLEEP_NS UINT64_C(100000000)

uint64_t read_clock(clockid_t clock);
uint64_t clock_ns(void);
uint64_t coarse_clock_ns(void);

/* Read the signal, then test the condition, then wait with what was read. */
static inline uint64_t signal_read(word *signal) {
    return load_acquire(signal); /* [signal] */
}

/* Returns after a notification, a POSIX signal or the time given, with the time that it took. */
uint64_t signal_wait(word *signal, uint64_t seen, uint64_t most_ns);

/* The same without spinning first, for one that is seldom woken. */
void signal_sleep(word *signal, uint64_t seen, uint64_t most_ns);

void signal_notify(word *signal);

/* Wakes any sleepers, at the cost of one load when there are none. It can miss a peer that is just
 * falling asleep. */
static inline void signal_nudge(word *signal) {
    if (load_relaxed(signal) & 1) {
        signal_notify(signal);
    }
}

/* Whether a peer holds the lock on that byte. The descriptor must hold no lock itself. */
bool byte_is_locked(int descriptor, uint64_t byte);
