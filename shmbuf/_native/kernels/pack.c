#include "pack.h"

#include "copy.h"
#include "cpu.h"
#include "stream.h"

#include <stdlib.h>
#include <string.h>

/* Rows are packed a block at a time, column by column, within the first-level cache. */
#define BLOCK_BYTES 16384
#define LEAST_STREAMED_BYTES ((size_t)64 << 10)
#define LEAST_STREAMED_PIECE_BYTES 4096 /* each piece costs two fences */
/* Of a row's values, on average. Smaller ones are packed faster by column than one by one. */
#define LEAST_MERGED_BYTES 64

static int by_offset(const void *first, const void *second) {
    size_t a = ((const struct placement *)first)->offset;
    size_t b = ((const struct placement *)second)->offset;
    return (a > b) - (a < b);
}

void packing_init(struct packing *packing, struct placement *placements, size_t count,
                  size_t row_bytes) {
    size_t end = 0;
    bool gapless = true;
    qsort(placements, count, sizeof *placements, by_offset);
    for (size_t i = 0; i < count; end += placements[i++].size) {
        gapless &= placements[i].offset == end;
    }
    *packing = (struct packing){.row_bytes = row_bytes,
                                .block_rows = MAX(BLOCK_BYTES / row_bytes, 1),
                                .placement_count = count,
                                .placements = placements,
                                .gapless = gapless && row_bytes - end < CACHE_LINE,
                                .padding = row_bytes - end};
}

void packing_free(struct packing *packing) {
    free(packing->placements);
}

static void pack_one(const struct packing *packing, const struct source *sources, size_t row,
                     char *to) {
    const struct placement *placed = packing->placements, *end = placed + packing->placement_count;
    for (; placed < end; placed++) {
        copy_one(to + placed->offset, source_row(&sources[placed->column], row), placed->size);
        CRASH_POINT("append.half_written");
    }
}

static void pack_block(const struct packing *packing, const struct source *sources,
                       const struct casting *castings, size_t first, size_t count, char *to) {
    for (size_t i = 0; i < packing->placement_count; i++) {
        struct placement placed = packing->placements[i];
        const struct source *source = &sources[placed.column];
        const struct casting *casting = castings ? &castings[placed.column] : NULL;
        if (casting && casting->cast) {
            casting->cast->copy(to + placed.offset, packing->row_bytes,
                                &(struct grid){source_row(source, first), source->stride,
                                               casting->step, count, casting->elements});
        } else {
            copy_strided(to + placed.offset, (ptrdiff_t)packing->row_bytes,
                         source_row(source, first), source->stride, placed.size, count);
        }
        CRASH_POINT("append.half_written");
    }
}

/* For rows that have just been packed at `to`, and are the run's from `index` on. A value that was
 * cast is compared as it is stored. */
static inline void compare_block(const struct packing *packing, const struct source *sources,
                                 const struct casting *castings, size_t first, size_t index,
                                 size_t count, const char *to) {
    const struct comparison *comparison = packing->comparison;
    for (size_t i = 0; comparison && i < comparison->pair_count; i++) {
        const struct pair *pair = &comparison->pairs[i];
        struct source earlier = {to + pair->earlier_offset, (ptrdiff_t)packing->row_bytes};
        struct source later = {to + pair->later_offset, (ptrdiff_t)packing->row_bytes};
        if (!castings) {
            earlier = source_from(sources[pair->earlier], first + index);
            later = source_from(sources[pair->later], first + index);
        }
        compare_pair(comparison, pair, earlier, later, index, count);
    }
}

static void stream_staged(const struct packing *packing, const struct source *sources,
                          const struct casting *castings, size_t first, size_t count, char *to) {
    _Alignas(CACHE_LINE) char staging[BLOCK_BYTES];
    memset(staging, 0, MIN(packing->block_rows, count) * packing->row_bytes); /* for the padding */
    struct stream stream;
    stream_open(&stream, to);
    for (size_t i = 0; i < count; i += packing->block_rows) {
        size_t rows = MIN(packing->block_rows, count - i);
        pack_block(packing, sources, castings, first + i, rows, staging);
        compare_block(packing, sources, castings, first, i, rows, staging);
        stream_write(&stream, staging, rows * packing->row_bytes);
    }
    stream_close(&stream);
}

#ifdef __x86_64__
#include <immintrin.h>

/* The sources take turns at each row, and the hardware's prefetcher then falls behind. Without
 * prefetching this far ahead, an add from arrays that have left the cache takes twice as long. */
#define SOURCE_AHEAD_BYTES 2048

/* A line of the destination, put together in a register. On Zen 4, staging it in memory nearly
 * halves the speed. */
struct line {
    __m512i bytes;
    char *at;
    size_t filled;  /* less than a line */
    __mmask64 ours; /* all of it, unless the rows start within this line */
};

static inline __mmask64 lowest(size_t count) {
    return (UINT64_C(1) << count) - 1;
}

/* One row's comparison of a pair. It is made while the later value is in registers, since for wide
 * rows a pass of its own would double the time of an add. */
struct check {
    const char *earlier;
    char *expected;
    __m512i differing_bits;
};

/* Takes the bytes that `mask` names, of the 64 that start at `offset` in the value. */
FOR_AVX512 static inline void check_bytes(struct check *check, ptrdiff_t offset, __mmask64 mask,
                                          __m512i later) {
    if (check) {
        void *expected = (void *)((uintptr_t)check->expected + (uintptr_t)offset);
        const void *earlier = (const void *)((uintptr_t)check->earlier + (uintptr_t)offset);
        check->differing_bits |=
            _mm512_maskz_loadu_epi8(mask, expected) ^ _mm512_maskz_loadu_epi8(mask, earlier);
        _mm512_mask_storeu_epi8(expected, mask, later);
    }
}

/* A masked load reads only the bytes that its mask names, so none outside the value. `check` may be
 * NULL. */
FOR_AVX512 static inline __attribute__((always_inline)) void
line_append(struct line *line, const char *from, size_t size, struct check *check) {
    const void *shifted = (const void *)((uintptr_t)from - line->filled);
    size_t taken = CACHE_LINE - line->filled;
    if (size < taken) {
        line->bytes = _mm512_mask_loadu_epi8(line->bytes, lowest(size) << line->filled, shifted);
        check_bytes(check, -(ptrdiff_t)line->filled, lowest(size) << line->filled, line->bytes);
        line->filled += size;
        return;
    }
    __m512i full = _mm512_mask_loadu_epi8(line->bytes, ~lowest(line->filled), shifted);
    check_bytes(check, -(ptrdiff_t)line->filled, ~lowest(line->filled), full);
    if (line->ours == UINT64_MAX) {
        _mm512_stream_si512((__m512i *)line->at, full);
    } else {
        _mm512_mask_storeu_epi8(line->at, line->ours, full);
        line->ours = UINT64_MAX;
    }
    for (line->at += CACHE_LINE; taken + CACHE_LINE <= size; taken += CACHE_LINE) {
        prefetch_line((const char *)((uintptr_t)from + taken + SOURCE_AHEAD_BYTES));
        full = _mm512_loadu_si512(from + taken);
        check_bytes(check, (ptrdiff_t)taken, UINT64_MAX, full);
        _mm512_stream_si512((__m512i *)line->at, full);
        line->at += CACHE_LINE;
    }
    line->filled = size - taken;
    line->bytes = _mm512_maskz_loadu_epi8(lowest(line->filled), from + taken);
    check_bytes(check, (ptrdiff_t)taken, lowest(line->filled), line->bytes);
}

FOR_AVX512 static inline __attribute__((always_inline)) void
merge_rows(const struct packing *packing, const struct comparison *comparison,
           const struct source *sources, size_t first, size_t count, char *to) {
    static const char zeros[CACHE_LINE];
    size_t before = (uintptr_t)to % CACHE_LINE, envs = comparison ? comparison->envs : 1;
    struct line line = {_mm512_setzero_si512(), to - before, before, ~lowest(before)};
    fence_streaming();
    for (size_t row = first, env = 0; row < first + count; row++) {
        for (size_t i = 0; i < packing->placement_count; i++) {
            struct placement placed = packing->placements[i];
            const char *value = source_row(&sources[placed.column], row);
            if (!comparison || !placed.pair) {
                line_append(&line, value, placed.size, NULL);
                continue;
            }
            struct check check = {source_row(&sources[placed.pair->earlier], row),
                                  placed.pair->expected + env * placed.size,
                                  _mm512_setzero_si512()};
            line_append(&line, value, placed.size, &check);
            if (_mm512_test_epi64_mask(check.differing_bits, check.differing_bits)) {
                comparison->differs[row - first] = true;
            }
        }
        if (packing->padding) {
            line_append(&line, zeros, packing->padding, NULL);
        }
        env = env + 1 < envs ? env + 1 : 0;
    }
    _mm512_mask_storeu_epi8(line.at, line.ours & lowest(line.filled), line.bytes);
    fence_streaming();
}

FOR_AVX512 static void stream_merged(const struct packing *packing, const struct source *sources,
                                     size_t first, size_t count, char *to) {
    if (packing->comparison) {
        merge_rows(packing, packing->comparison, sources, first, count, to);
    } else { /* a loop of its own, with nothing left of the comparison */
        merge_rows(packing, NULL, sources, first, count, to);
    }
}
#endif

static bool stream_rows(const struct packing *packing, const struct source *sources,
                        const struct casting *castings, size_t first, size_t count, char *to) {
#ifdef __x86_64__
    if (cpu_vectors == VECTORS_AVX512 && packing->gapless && !castings &&
        packing->row_bytes >= LEAST_MERGED_BYTES * packing->placement_count) {
        stream_merged(packing, sources, first, count, to);
        return true;
    }
#endif
    if (packing->row_bytes > BLOCK_BYTES) {
        return false;
    }
    stream_staged(packing, sources, castings, first, count, to);
    return true;
}

static __attribute__((noinline)) void pack_many(const struct packing *packing,
                                                const struct source *sources,
                                                const struct casting *castings, size_t first,
                                                size_t count, char *to) {
    if (MAX(count, packing->total_rows) * packing->row_bytes >= LEAST_STREAMED_BYTES &&
        count * packing->row_bytes >= LEAST_STREAMED_PIECE_BYTES &&
        stream_rows(packing, sources, castings, first, count, to)) {
        return;
    }
    for (size_t i = 0; i < count; i += packing->block_rows) {
        size_t rows = MIN(packing->block_rows, count - i);
        pack_block(packing, sources, castings, first + i, rows, to + i * packing->row_bytes);
        compare_block(packing, sources, castings, first, i, rows, to + i * packing->row_bytes);
    }
}

void pack_rows(const struct packing *packing, const struct source *sources,
               const struct casting *castings, size_t first, size_t count, char *to) {
    if (count == 1 && !castings && packing->row_bytes < LEAST_STREAMED_BYTES) {
        pack_one(packing, sources, first, to);
        compare_block(packing, sources, NULL, first, 0, 1, to);
    } else {
        pack_many(packing, sources, castings, first, count, to);
    }
}
