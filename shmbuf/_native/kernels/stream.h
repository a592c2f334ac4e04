/* Writing around the cache, for copies that would only flush it. They go in whole lines, which is
 * what makes that fast. */
#pragma once

#include "../shared.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* Streaming stores ignore C11 fences on x86, so a run of them has this on both sides. Before, it
 * extends the release of [claim] to them, and after, that of [commit]. */
static inline void fence_streaming(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

/* A streaming copy, which takes consecutive pieces of any size. Opening and closing it are
 * fences. */
struct stream {
    _Alignas(CACHE_LINE) char carry[CACHE_LINE];
    char *to;       /* where the carry belongs */
    size_t carried; /* less than a line; while any, `to` is aligned */
};

void stream_open(struct stream *stream, char *to);
void stream_close(struct stream *stream);

/* With each line it prefetches one of a `later` piece, unless that is NULL, so that reading and
 * writing overlap. */
void stream_write_ahead(struct stream *stream, const char *from, size_t size, const char *later);

static inline void stream_write(struct stream *stream, const char *from, size_t size) {
    stream_write_ahead(stream, from, size, NULL);
}
