/* Copy kernels. They know nothing of the protocols. */
#pragma once

#include "shared.h"

/* Above this a copy would only flush the cache, so it goes around it. */
#define STREAMING_BYTES ((size_t)1 << 20)

void copy_strided(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                  size_t size, size_t count);

/* Copies `size` bytes at `offset` of each row. */
void copy_gathered(char *to, ptrdiff_t to_stride, const char *const *rows, size_t offset,
                   size_t size, size_t count);

/* Writes consecutive pieces around the cache, in whole lines, which is what makes that fast. */
struct stream {
    _Alignas(CACHE_LINE) char carry[CACHE_LINE];
    char *to;       /* where the carry belongs */
    size_t carried; /* less than a line; while any, `to` is aligned */
};

/* Streaming stores ignore C11 fences on x86, so both of these fence them against other stores. */
void stream_open(struct stream *stream, char *to);
void stream_close(struct stream *stream);

void stream_write(struct stream *stream, const char *from, size_t size);

/* Past this the hardware's own prefetcher has picked up the pattern. */
#define PREFETCH_BYTES 2048

static inline void prefetch_row(const char *row, size_t size) {
    size = MIN(size, PREFETCH_BYTES);
    for (size_t offset = 0; offset < size; offset += CACHE_LINE) {
        __builtin_prefetch(row + offset);
    }
    __builtin_prefetch(row + size - 1);
}
