#include "readers.h"

#include "../futex.h"
#include "sigbus.h"

#include <time.h>

#define PAUSE_NS 100000
/* Retry limit. A restarted read skips the rows that are gone, so reaching it means corruption. */
#define MOST_ATTEMPTS 16

/* Returns what to pass to `read_end`. */
static word *read_begin(const struct readers *readers) {
    if (!readers->own_reads) {
        return NULL;
    }
    word *reads = &readers->own_reads[load_relaxed(readers->epoch) % 2];
    count_up(reads, 1);
    atomic_thread_fence(memory_order_seq_cst); /* [drain] */
    return reads;
}

static void read_end(word *reads) {
    if (reads) {
        atomic_fetch_sub_explicit(reads, 1, memory_order_release); /* [drained] */
    }
}

struct attempt {
    read_function *read;
    void *context;
    enum outcome outcome;
};

static void attempt_read(void *argument) {
    struct attempt *attempt = argument;
    attempt->outcome = attempt->read(attempt->context);
}

enum outcome readers_run_counted(const struct readers *readers, read_function *read,
                                 void *context) {
    struct attempt attempt = {read, context, CORRUPT};
    bool finished = false;
    for (int attempts = 0; !finished && attempts < MOST_ATTEMPTS; attempts++) {
        word *reads = read_begin(readers);
        finished = survive_sigbus(readers->file, readers->file_size, attempt_read, &attempt);
        read_end(reads);
    }
    return attempt.outcome;
}

static bool drain(const struct readers *readers, size_t which, uint64_t deadline) {
    for (size_t index = 0; index < readers->peer_count; index++) {
        word *peer = readers->peers + index * PEER_WORD_COUNT;
        uint64_t ticket;
        while (load_acquire(&peer[PEER_READS + which]) && /* [drained] */
               (ticket = load_relaxed(&peer[PEER_TICKET])) &&
               byte_is_locked(readers->probe_descriptor, ticket)) {
            if (clock_ns() >= deadline) {
                return false;
            }
            nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS}, NULL);
        }
    }
    return true;
}

/* A reader may have chosen its word long ago, so both must be seen empty. */
bool readers_drain(const struct readers *readers, uint64_t most_ns) {
    uint64_t deadline = clock_ns() + most_ns, epoch = load_relaxed(readers->epoch);
    atomic_thread_fence(memory_order_seq_cst); /* [drain] */
    if (!drain(readers, (epoch + 1) % 2, deadline)) {
        return false;
    }
    store_relaxed(readers->epoch, epoch + 1);
    return drain(readers, epoch % 2, deadline);
}
