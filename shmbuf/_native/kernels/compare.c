#include "compare.h"

#include "copy.h"
#include "cpu.h"

/* For values up to this size, a call to memcmp costs more than the comparison. */
#define LARGEST_INLINED 128

typedef uint64_t two_words __attribute__((vector_size(16)));

#define XOR_AT(type, offset)                                                                       \
    __extension__({                                                                                \
        type one, other;                                                                           \
        memcpy(&one, a + (offset), sizeof one);                                                    \
        memcpy(&other, b + (offset), sizeof other);                                                \
        one ^ other;                                                                               \
    })

/* The last load may overlap the one before it. `size` is not 0. */
static inline bool bytes_differ(const char *a, const char *b, size_t size) {
    if (size > LARGEST_INLINED) {
        return memcmp(a, b, size);
    }
    if (size >= 16) {
        two_words bits = XOR_AT(two_words, size - 16);
        for (size_t at = 0; at + 16 < size; at += 16) {
            bits |= XOR_AT(two_words, at);
        }
        return bits[0] | bits[1];
    }
    if (size >= 8) {
        return XOR_AT(uint64_t, 0) | XOR_AT(uint64_t, size - 8);
    }
    if (size >= 4) {
        return XOR_AT(uint32_t, 0) | XOR_AT(uint32_t, size - 4);
    }
    return XOR_AT(uint8_t, 0) | XOR_AT(uint8_t, size / 2) | XOR_AT(uint8_t, size - 1);
}

static inline void mark_differing(uint8_t *differs, struct source one, struct source other,
                                  size_t size, size_t count) {
    if (count > 1 && one.stride == (ptrdiff_t)size && other.stride == (ptrdiff_t)size &&
        size <= LARGEST_INLINED && !memcmp(one.data, other.data, count * size)) {
        return;
    }
    for (size_t i = 0; i < count; i++) {
        if (bytes_differ(source_row(&one, i), source_row(&other, i), size)) {
            differs[i] = true;
        }
    }
}

#ifdef __x86_64__
typedef uint64_t eight_words __attribute__((vector_size(CACHE_LINE), aligned(1), may_alias));

/* Compares a large value and replaces it, in one pass. */
FOR_AVX512 static bool differed_before_replacing(char *expected, const char *earlier,
                                                 const char *later, size_t size) {
    size_t last = size - CACHE_LINE;
    eight_words bits = *(eight_words *)(expected + last) ^ *(const eight_words *)(earlier + last);
    for (size_t at = 0; at < last; at += CACHE_LINE) {
        bits |= *(eight_words *)(expected + at) ^ *(const eight_words *)(earlier + at);
        *(eight_words *)(expected + at) = *(const eight_words *)(later + at);
    }
    *(eight_words *)(expected + last) = *(const eight_words *)(later + last);
    return bits[0] | bits[1] | bits[2] | bits[3] | bits[4] | bits[5] | bits[6] | bits[7];
}
#endif

void compare_pair(const struct comparison *comparison, const struct pair *pair,
                  struct source earlier, struct source later, size_t first, size_t count) {
    size_t envs = comparison->envs, size = pair->size, step = MIN(count, envs);
    uint8_t *differs = comparison->differs + first;
#ifdef __x86_64__
    if (size > LARGEST_INLINED && cpu_vectors == VECTORS_AVX512) {
        for (size_t row = 0, env = first % envs; row < count; row++) {
            differs[row] |=
                differed_before_replacing(pair->expected + env * size, source_row(&earlier, row),
                                          source_row(&later, row), size);
            env = env + 1 < envs ? env + 1 : 0;
        }
        return;
    }
#endif
    if (count == 1 && !first) {
        *differs |= bytes_differ(pair->expected, earlier.data, size);
        copy_one(pair->expected, later.data, size);
        return;
    }
    /* Only the first step's predecessors are not among these rows. A step may start at any env. */
    for (size_t row = 0, env = first % envs, run; row < step; row += run, env = 0) {
        run = MIN(step - row, envs - env);
        struct source expected = {pair->expected + env * size, (ptrdiff_t)size};
        mark_differing(differs + row, expected, source_from(earlier, row), size, run);
    }
    mark_differing(differs + step, later, source_from(earlier, step), size, count - step);
    for (size_t row = count - step, env = (first + row) % envs, run; row < count;
         row += run, env = 0) {
        run = MIN(count - row, envs - env);
        if (later.stride == (ptrdiff_t)size) {
            memcpy(pair->expected + env * size, source_row(&later, row), run * size);
        } else {
            copy_strided(pair->expected + env * size, (ptrdiff_t)size, source_row(&later, row),
                         later.stride, size, run);
        }
    }
}
