/* Lets the peer that gives memory back wait for the readers that may still touch it.
 *
 * A reader copies before it checks, and touching a page that was given back takes a page again,
 * or fails on a full mount. So each peer counts its reads in flight, in one of two words of
 * its entry in the table of peers. New reads go to the word that the arena's epoch names, so that
 * the other one drains however busy the peer is. By [drain], a read that the waiter has not seen
 * sees the floors that the waiter raised before.
 *
 * A stopped reader is not waited for without end. The pages that it takes when it resumes are given
 * back again once its read has ended, and on a full mount its read starts afresh (sigbus.h). */
#pragma once

#include "../shared.h"

#define PEER_WORDS(X) X(PEER_TICKET, 0) X(PEER_READS, 5) /* and 6 */
enum { PEER_WORDS(AS_ENUMERATOR) PEER_WORD_COUNT = 32 };

struct readers {
    word *epoch; /* NULL where no memory is ever given back */
    word *peers;
    size_t peer_count;
    word *own_reads; /* NULL for a mere observer */
    int probe_descriptor;
    const char *file; /* the mapping, if it is of a file that has holes; otherwise NULL */
    size_t file_size;
    /* With a store, the cache is all that is given back, and disk_read.h counts the reads of it. */
    bool only_for_cache;
};

typedef enum outcome read_function(void *context);

enum outcome readers_run_counted(const struct readers *readers, read_function *read, void *context);

/* All access to rows that the caller has not locked goes through this. `read` must look at the
 * floors before it touches a row. It can be abandoned at any such touch, and is then called again,
 * so progress that it keeps in `context` must be volatile. */
static inline enum outcome readers_run(const struct readers *readers, read_function *read,
                                       void *context) {
    return readers->epoch && !readers->only_for_cache ? readers_run_counted(readers, read, context)
                                                      : read(context);
}

/* Waits until the reads that live peers began before this call have ended. False on a timeout. */
bool readers_drain(const struct readers *readers, uint64_t most_ns);
