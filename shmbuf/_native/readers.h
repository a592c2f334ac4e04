/* Lets the peer that gives memory back wait for the readers that may still touch it.
 *
 * A reader copies before it checks, and touching a page that was given back takes a page again,
 * or raises SIGBUS on a full mount. So each peer counts its reads in flight, in one of two words of
 * its entry in the table of peers. New reads go to the word that the arena's epoch names, so that
 * the other one drains however busy the peer is. By [drain], a read that the waiter has not seen
 * sees the floors that the waiter raised before. */
#pragma once

#include "shared.h"

#define PEER_WORDS(X) X(PEER_TICKET, 0) X(PEER_READS, 5) /* and 6 */
enum { PEER_WORDS(AS_ENUMERATOR) PEER_WORD_COUNT = 32 };

struct readers {
    word *epoch;
    word *peers;
    size_t peer_count;
    word *own_reads; /* NULL where no memory is ever given back, or for a mere observer */
    int probe_descriptor;
};

/* Returns what to pass to `read_end`. Read the floors only after this. */
static inline word *read_begin(const struct readers *readers) {
    if (!readers->own_reads) {
        return NULL;
    }
    word *reads = &readers->own_reads[load_relaxed(readers->epoch) % 2];
    count_up(reads, 1);
    atomic_thread_fence(memory_order_seq_cst); /* [drain] */
    return reads;
}

static inline void read_end(word *reads) {
    if (reads) {
        atomic_fetch_sub_explicit(reads, 1, memory_order_release); /* [drained] */
    }
}

/* Waits until the reads that live peers began before this call have ended. False on a timeout. */
bool readers_drain(const struct readers *readers, uint64_t most_ns);
