/* Words of shared memory, and the meaning of those in a buffer's control block.
 *
 * Every ordering that a protocol rests on has a label, such as [claim]. The release and the
 * acquire that pair with each other carry the same one.
 *
 * Any peer may have written anything to a shared word. Read it once, and check it before use. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef _Atomic uint64_t word;

#define CACHE_LINE 64
#define TICKET_LIMIT (UINT64_C(1) << 30) /* above every peer's ticket */

/* Each argument is evaluated once, since it may be a shared word. */
#define MIN(a, b) CHOOSE(<, a, b, __COUNTER__)
#define MAX(a, b) CHOOSE(>, a, b, __COUNTER__)
#define CHOOSE(is, a, b, n) CHOOSE_NAMED(is, a, b, n)
#define CHOOSE_NAMED(is, a, b, n)                                                                  \
    __extension__({                                                                                \
        __typeof__((a) + (b)) first_##n = (a), second_##n = (b);                                   \
        first_##n is second_##n ? first_##n : second_##n;                                          \
    })

#define load_relaxed(at) atomic_load_explicit(at, memory_order_relaxed)
#define load_acquire(at) atomic_load_explicit(at, memory_order_acquire)
#define store_relaxed(at, value) atomic_store_explicit(at, value, memory_order_relaxed)
#define store_release(at, value) atomic_store_explicit(at, value, memory_order_release)
#define count_up(at, by) atomic_fetch_add_explicit(at, by, memory_order_relaxed)
#define fence_acquire() atomic_thread_fence(memory_order_acquire)
#define fence_release() atomic_thread_fence(memory_order_release)

/* Indices, grouped into cache lines by who writes them. format/words.py has them all.
 * BINDING takes three words. */
#define CONTROL_WORDS(X)                                                                           \
    X(DATA_SIGNAL, 0)                                                                              \
    X(DISK_ERROR, 1)                                                                               \
    X(ROOM_SIGNAL, 8)                                                                              \
    X(DELIVERED, 16)                                                                               \
    X(READERS_WAITED_NS, 17)                                                                       \
    X(STALE, 18)                                                                                   \
    X(QUARANTINED, 19)                                                                             \
    X(LATE_UPDATES, 20)                                                                            \
    X(MASKED_ENVS, 23)                                                                             \
    X(WRITTEN, 24)                                                                                 \
    X(DROPPED, 25)                                                                                 \
    X(WRITERS_WAITED_NS, 26)                                                                       \
    X(FLUSH_SIGNAL, 27)                                                                            \
    X(UNWRITTEN_CREDIT, 28)                                                                        \
    X(NEXT_CACHE_BLOCK, 29)                                                                        \
    X(FINDINGS, 32)                                                                                \
    X(MISSED, 33)                                                                                  \
    X(SCANNED, 34)                                                                                 \
    X(DISK_BYTES, 35)                                                                              \
    X(DISK_PINNED_BYTES, 36)                                                                       \
    X(DISK_DURABLE_NS, 37)                                                                         \
    X(DISK_DURABLE_ROWS, 38)                                                                       \
    X(NEWEST_SEGMENT, 39)                                                                          \
    X(HOLDER, 40)                                                                                  \
    X(TOP_LEAF, 41)                                                                                \
    X(HARD_CEILING, 43)                                                                            \
    X(CUSHION, 44)                                                                                 \
    X(MOUNT_CUSHION, 45)                                                                           \
    X(CEILING, 46)                                                                                 \
    X(RETIREMENTS, 47)                                                                             \
    X(ROOM, 52)                                                                                    \
    X(BINDING, 53)                                                                                 \
    X(NEXT_BLOCK, 56)                                                                              \
    X(NEXT_LOG_BLOCK, 57)                                                                          \
    X(LOG_SHORTAGE, 58)                                                                            \
    X(GIVEN_BACK, 59)                                                                              \
    X(UPDATE_PAUSE_NS, 60)                                                                         \
    X(ROOM_WANTED, 61)                                                                             \
    X(OPEN_BLOCKS, 62)                                                                             \
    X(OPEN_LOG_BLOCKS, 63)                                                                         \
    X(OPEN_CACHE_BLOCKS, 30)

#define AS_ENUMERATOR(name, value) name = value,
enum { CONTROL_WORDS(AS_ENUMERATOR) CONTROL_WORD_COUNT = 64 };

/* How a native call has ended. Python decides whether to convert, wait, retry or raise.
 *
 * DONE: it succeeded.
 * NEEDS_UPKEEP: Python must first check the peers, or the handle is closed or forked.
 * NEEDS_CONVERSION: Python must convert the caller's arrays, or explain what is wrong with them.
 * STARVED: what the call needs is not there yet, such as a row that can be sampled.
 * ALL_BAD: all that it could give has a bad value.
 * OVERTAKEN: a writer overwrote the data while it was being read.
 * CORRUPT: the shared words make no sense.
 * NO_MEMORY: malloc failed.
 * UNFINISHED: it has done as much work as one call may (effort.h), and can be called again.
 * CONTENDED: concurrent updates kept spoiling the copy, or another thread's add is under way.
 * DISJOINT: most steps do not join up, so windows are refused (replay/continuity.h).
 * NO_ROOM: the limits do not let the log grow.
 * DISK_BEHIND: a writer must wait for the flusher or the monitor, or a disk read has timed out.
 * DISK_FAILED: the store cannot be written.
 * BAD_FILE: a file of the store cannot be read, or is damaged. */
#define OUTCOMES(X)                                                                                \
    X(DONE, 0)                                                                                     \
    X(NEEDS_UPKEEP, 1)                                                                             \
    X(NEEDS_CONVERSION, 2)                                                                         \
    X(STARVED, 3)                                                                                  \
    X(ALL_BAD, 4)                                                                                  \
    X(OVERTAKEN, 5)                                                                                \
    X(CORRUPT, 6)                                                                                  \
    X(NO_MEMORY, 7)                                                                                \
    X(UNFINISHED, 8)                                                                               \
    X(CONTENDED, 9)                                                                                \
    X(DISJOINT, 10)                                                                                \
    X(NO_ROOM, 11)                                                                                 \
    X(DISK_BEHIND, 12)                                                                             \
    X(DISK_FAILED, 13)                                                                             \
    X(BAD_FILE, 14)

enum outcome { OUTCOMES(AS_ENUMERATOR) };

/* A build with -DSHMBUF_CRASH_POINTS can signal itself at each of these; see crash.c. */
#ifdef SHMBUF_CRASH_POINTS
void crash_point(const char *name);
#define CRASH_POINT(name) crash_point(name)
#else
#define CRASH_POINT(name) ((void)0)
#endif
