#include "stream.h"

#include "copy.h"
#include "cpu.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

#define DEFINE_STREAM_LINES(name, target, vector, load, storage)                                   \
    target static void name(char *to, const char *from, size_t size, const char *later) {          \
        for (size_t line = 0; line < size; line += CACHE_LINE) {                                   \
            if (later) {                                                                           \
                prefetch_line(later + line);                                                       \
            }                                                                                      \
            for (size_t at = line; at < line + CACHE_LINE; at += sizeof(vector)) {                 \
                storage((vector *)(to + at), load((const vector *)(from + at)));                   \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_STREAM_LINES(stream_lines_sse2, , __m128i, _mm_loadu_si128, _mm_stream_si128)
DEFINE_STREAM_LINES(stream_lines_avx2, FOR_AVX2, __m256i, _mm256_loadu_si256, _mm256_stream_si256)
DEFINE_STREAM_LINES(stream_lines_avx512, FOR_AVX512, __m512i, _mm512_loadu_si512,
                    _mm512_stream_si512)

static void stream_lines(char *to, const char *from, size_t size, const char *later) {
    if (cpu_vectors == VECTORS_AVX512) {
        stream_lines_avx512(to, from, size, later);
    } else if (cpu_vectors == VECTORS_AVX2) {
        stream_lines_avx2(to, from, size, later);
    } else {
        stream_lines_sse2(to, from, size, later);
    }
}
#else
/* Arm cores notice a run of whole-line stores by themselves. */
static void stream_lines(char *to, const char *from, size_t size, const char *later) {
    if (later && size) {
        prefetch_row(later, size);
    }
    memcpy(to, from, size);
}
#endif

void stream_open(struct stream *stream, char *to) {
    stream->to = to;
    stream->carried = 0;
    fence_streaming();
}

void stream_close(struct stream *stream) {
    memcpy(stream->to, stream->carry, stream->carried);
    fence_streaming();
}

void stream_write_ahead(struct stream *stream, const char *from, size_t size, const char *later) {
    size_t head;
    if (later) {
        prefetch_line(later);
        prefetch_line(later + size - 1);
    }
    if (stream->carried) {
        head = MIN(size, CACHE_LINE - stream->carried);
        memcpy(stream->carry + stream->carried, from, head);
        stream->carried += head;
        if (stream->carried < CACHE_LINE) {
            return;
        }
        stream_lines(stream->to, stream->carry, CACHE_LINE, NULL);
        stream->to += CACHE_LINE;
    } else {
        head = MIN(size, -(uintptr_t)stream->to % CACHE_LINE);
        memcpy(stream->to, from, head);
        stream->to += head;
    }
    size_t whole = (size - head) / CACHE_LINE * CACHE_LINE;
    stream_lines(stream->to, from + head, whole, later ? later + CACHE_LINE : NULL);
    stream->to += whole;
    stream->carried = size - head - whole;
    memcpy(stream->carry, from + head + whole, stream->carried);
}
