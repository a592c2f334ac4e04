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

/* A condition on shared memory, for a waiter to spin on. The peer that makes it true need only call
 * `fence_before_nudging` and `signal_nudge`. It leaves the signal's word alone unless somebody
 * sleeps, which saves each of them a cache miss. */
struct condition {
    bool (*holds)(void *context);
    void *context;
    size_t waiters; /* how many may be waiting for the same peer */
};

/* Returns after a notification, a POSIX signal or the time given, or once the condition holds. The
 * result is the time that it took. */
uint64_t signal_wait_for(word *signal, uint64_t seen, struct condition condition, uint64_t most_ns);

static inline uint64_t signal_wait(word *signal, uint64_t seen, uint64_t most_ns) {
    return signal_wait_for(signal, seen, (struct condition){0}, most_ns);
}

/* The same without spinning first, for a thread that is seldom woken. */
void signal_sleep(word *signal, uint64_t seen, uint64_t most_ns);

void signal_notify(word *signal);

static inline void fence_before_nudging(void) {
    atomic_thread_fence(memory_order_seq_cst); /* [asleep] */
}

/* Wakes any sleepers, at the cost of one load when there are none. It can miss a peer that is just
 * falling asleep, unless that waits for a condition and the fence comes first. */
static inline void signal_nudge(word *signal) {
    if (load_relaxed(signal) & 1) {
        signal_notify(signal);
    }
}

/* Whether a peer holds the lock on that byte. The descriptor must hold no lock itself. */
bool byte_is_locked(int descriptor, uint64_t byte);
