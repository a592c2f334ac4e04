/* Copy kernels. They know nothing of the protocols. */
#pragma once

#include "../shared.h"

#include <string.h>

/* Two moves of constant widths, which may overlap, copy any size from `head` to `head + tail`. The
 * size is decided once for all rows, since for small fields a call to memcpy costs more than the
 * copy. */
#define COPY_EACH(source, head, tail)                                                              \
    for (size_t i = 0; i < count; i++, to += to_stride) {                                          \
        const char *value = source;                                                                \
        memcpy(to, value, head);                                                                   \
        memcpy(to + size - (tail), value + size - (tail), tail);                                   \
    }

#define COPY_BY_SIZE(source)                                                                       \
    if (size == 4) { /* the commonest, such as a reward */                                         \
        COPY_EACH(source, 4, 0)                                                                    \
    } else if (size > 128) {                                                                       \
        for (size_t i = 0; i < count; i++, to += to_stride) {                                      \
            memcpy(to, source, size);                                                              \
        }                                                                                          \
    } else if (size > 96) {                                                                        \
        COPY_EACH(source, 64, 64)                                                                  \
    } else if (size > 80) {                                                                        \
        COPY_EACH(source, 64, 32)                                                                  \
    } else if (size > 64) {                                                                        \
        COPY_EACH(source, 64, 16)                                                                  \
    } else if (size > 48) {                                                                        \
        COPY_EACH(source, 32, 32)                                                                  \
    } else if (size > 32) {                                                                        \
        COPY_EACH(source, 32, 16)                                                                  \
    } else if (size > 16) {                                                                        \
        COPY_EACH(source, 16, 16)                                                                  \
    } else if (size >= 8) {                                                                        \
        COPY_EACH(source, 8, 8)                                                                    \
    } else if (size > 4) {                                                                         \
        COPY_EACH(source, 4, 4)                                                                    \
    } else if (size >= 2) {                                                                        \
        COPY_EACH(source, 2, 2)                                                                    \
    } else if (size == 1) {                                                                        \
        COPY_EACH(source, 1, 1)                                                                    \
    }

static inline void copy_one(char *to, const char *from, size_t size) {
    const size_t count = 1, to_stride = 0;
    COPY_BY_SIZE(from)
}

void copy_strided(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                  size_t size, size_t count);

/* Copies `size` bytes at `offset` of each row. */
void copy_gathered(char *to, ptrdiff_t to_stride, const char *const *rows, size_t offset,
                   size_t size, size_t count);

/* Past this the hardware's own prefetcher has picked up the pattern. */
#define PREFETCH_BYTES 2048

/* Into the second-level cache: on Zen 4, aiming at the first makes a gather of small rows take
 * three times as long. */
static inline void prefetch_line(const char *at) {
    __builtin_prefetch(at, 0, 2);
}

static inline void prefetch_row(const char *row, size_t size) {
    size = MIN(size, PREFETCH_BYTES);
    for (size_t offset = 0; offset < size; offset += CACHE_LINE) {
        prefetch_line(row + offset);
    }
    prefetch_line(row + size - 1);
}
