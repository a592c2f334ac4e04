/* Bare loops that move a benchmark's bytes, with no protocol, no check and no Python. Each times
 * itself, and leaves the seconds of each of its `calls` in `seconds`. */
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define LINE 64
#define MOST_AHEAD 256

/* Rows of `row_bytes` in a circle, and how a loop goes through them. */
struct job {
    char *store, *block; /* the block is what an add reads, or a gather fills */
    uint64_t rows, row_bytes;
    uint64_t count;  /* of rows in one call */
    uint64_t cursor; /* the rows added, or the random state */
    uint64_t streamed;
    /* A gather copies these stretches, which count from the start of each drawn row. */
    uint64_t piece_count;
    const struct piece {
        uint64_t offset, size;
    } *pieces;
    uint64_t ahead, threads; /* rows that are prefetched, and threads that share the draws */
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* These two write around the cache. The caller fences. */
static inline void stream_line(char *to, const char *from) {
#if defined(__AVX512F__)
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
#elif defined(__x86_64__)
    for (size_t at = 0; at < LINE; at += 16) {
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
    }
#else
    memcpy(to, from, LINE);
#endif
}

static void stream(char *to, const char *from, size_t size) {
    size_t at = -(uintptr_t)to % LINE;
    memcpy(to, from, at);
    for (; at + LINE <= size; at += LINE) {
        stream_line(to + at, from + at);
    }
    memcpy(to + at, from + at, size - at);
}

static inline void copy(const struct job *job, char *to, const char *from, size_t size) {
    if (job->streamed) {
        stream(to, from, size);
    } else if (size < 16 || size > 256) {
        memcpy(to, from, size);
    } else {
        for (size_t at = 0; at + 16 < size; at += 16) {
            memcpy(to + at, from + at, 16);
            __asm__(""); /* or the compiler makes this loop a call of memcpy again */
        }
        memcpy(to + size - 16, from + size - 16, 16);
    }
}

static void fence(const struct job *job) {
    if (job->streamed) {
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
    }
}

/* Small adds are timed in groups, since the clock takes longer than one of them. */
void append(struct job *job, uint64_t calls, double *seconds) {
    size_t size = job->count * job->row_bytes, group = size < 4096 ? 256 : 1;
    uint64_t row = job->cursor % job->rows;
    for (uint64_t first = 0; first < calls; first += group) {
        uint64_t end = first + group < calls ? first + group : calls;
        double started = now();
        for (uint64_t call = first; call < end; call++) {
            copy(job, job->store + row * job->row_bytes, job->block, size);
            fence(job);
            row = row + job->count < job->rows ? row + job->count : 0;
        }
        double each = (now() - started) / (double)(end - first);
        for (uint64_t call = first; call < end; call++) {
            seconds[call] = each;
        }
    }
    job->cursor += calls * job->count;
}

static inline const char *draw(struct job *job) {
    job->cursor = job->cursor * 6364136223846793005u + 1442695040888963407u;
    return job->store + ((job->cursor >> 32) * job->rows >> 32) * job->row_bytes;
}

static inline const char *draw_and_prefetch(struct job *job) {
    const char *row = draw(job);
    for (const struct piece *p = job->pieces; p < job->pieces + job->piece_count; p++) {
        uintptr_t start = (uintptr_t)row + p->offset;
        uintptr_t end = start + (p->size < 2048 ? p->size : 2048);
        for (uintptr_t at = start / LINE * LINE; at < end; at += LINE) {
            __builtin_prefetch((const void *)at, 0, 2);
        }
    }
    return row;
}

/* For large pieces. It writes only whole lines, around the cache, and with each prefetches one of
 * a later row, so that reading and writing overlap. */
static void gather_streamed(struct job *shared) {
    struct job job = *shared;
    const char *drawn[MOST_AHEAD];
    _Alignas(LINE) char carry[2 * LINE];
    size_t carried = (uintptr_t)job.block % LINE;
    char *to = job.block - carried;
    for (uint64_t i = 0; i < job.ahead; i++) {
        drawn[i] = draw_and_prefetch(&job);
    }
    for (uint64_t i = 0; i < job.count; i++) {
        const char *row = drawn[i % MOST_AHEAD];
        const char *later = drawn[(i + job.ahead) % MOST_AHEAD] = draw(&job);
        for (const struct piece *p = job.pieces; p < job.pieces + job.piece_count; p++) {
            size_t at = p->offset + LINE - carried, end = p->offset + p->size;
            __builtin_prefetch(later + p->offset, 0, 2);
            memcpy(carry + carried, row + p->offset, LINE);
            if (to < job.block) {
                memcpy(job.block, carry + carried, LINE - carried);
            } else {
                stream_line(to, carry);
            }
            for (to += LINE; at + LINE <= end; at += LINE, to += LINE) {
                __builtin_prefetch(later + at, 0, 2);
                stream_line(to, row + at);
            }
            __builtin_prefetch(later + at, 0, 2);
            __builtin_prefetch(later + end - 1, 0, 2);
            memcpy(carry, row + at, carried = end - at);
        }
    }
    memcpy(to, carry, carried);
    fence(&job);
    shared->cursor = job.cursor;
}

static void gather_once(struct job *shared) {
    if (shared->streamed) {
        gather_streamed(shared);
        return;
    }
    struct job job = *shared;
    const char *drawn[MOST_AHEAD];
    char *to = job.block;
    for (uint64_t i = 0; i < job.count + job.ahead; i++) {
        if (i >= job.ahead) {
            const char *row = drawn[(i - job.ahead) % MOST_AHEAD];
            for (const struct piece *p = job.pieces; p < job.pieces + job.piece_count; p++) {
                copy(&job, to, row + p->offset, p->size);
                to += p->size;
            }
        }
        if (i < job.count) {
            drawn[i % MOST_AHEAD] = draw_and_prefetch(&job);
        }
    }
    shared->cursor = job.cursor;
}

struct half {
    struct job job;
    uint64_t calls;
    pthread_barrier_t done;
};

static void *gather_half(void *argument) {
    struct half *half = argument;
    for (uint64_t call = 0; call < half->calls; call++) {
        gather_once(&half->job);
        pthread_barrier_wait(&half->done);
    }
    return NULL;
}

/* With two threads, each fills half of the block. */
void gather(struct job *job, uint64_t calls, double *seconds) {
    struct job own = *job;
    struct half other = {.job = *job, .calls = calls};
    pthread_t thread;
    bool shared = job->threads > 1;
    if (shared) {
        other.job.count = job->count / 2;
        other.job.cursor = ~job->cursor;
        own.count -= other.job.count;
        for (uint64_t p = 0; p < job->piece_count; p++) {
            other.job.block += own.count * job->pieces[p].size;
        }
        pthread_barrier_init(&other.done, NULL, 2);
        pthread_create(&thread, NULL, gather_half, &other);
    }
    for (uint64_t call = 0; call < calls; call++) {
        double started = now();
        gather_once(&own);
        if (shared) {
            pthread_barrier_wait(&other.done);
        }
        seconds[call] = now() - started;
    }
    if (shared) {
        pthread_join(thread, NULL);
        pthread_barrier_destroy(&other.done);
    }
    job->cursor = own.cursor;
}

/* A hand-over with nothing but a futex wake. Each side has a word, in a cache line of its own. */
static void send_number(_Atomic uint32_t *word, uint32_t number) {
    atomic_store(word, number);
    syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
}

static void await_number(_Atomic uint32_t *word, uint32_t number) {
    for (uint32_t seen; (seen = atomic_load(word)) != number;) {
        syscall(SYS_futex, word, FUTEX_WAIT, seen, NULL, NULL, 0);
    }
}

static int64_t monotonic_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Sends numbers, each `pause_ns` after the echo of the last, and notes when each send began. */
void ask(_Atomic uint32_t *out, _Atomic uint32_t *back, int64_t count, int64_t pause_ns,
         int64_t *began) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t number = atomic_load(out) + 1;
        for (int64_t until = monotonic_ns() + pause_ns; (began[i] = monotonic_ns()) < until;) {
        }
        send_number(out, number);
        await_number(back, number);
    }
}

/* Sends each number back, and notes when it had it in hand. */
void echo(_Atomic uint32_t *out, _Atomic uint32_t *back, int64_t count, int64_t *arrived) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t number = atomic_load(back) + 1;
        await_number(out, number);
        arrived[i] = monotonic_ns();
        send_number(back, number);
    }
}
