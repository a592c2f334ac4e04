#include "codec.h"

#include "copy.h"
#include "cpu.h"
#include "random.h"

#include <string.h>

typedef uint64_t lanes __attribute__((vector_size(16)));

lz4_function *lz4_compress, *lz4_decompress;

void xor_bytes(char *to, const char *one, const char *other, size_t size) {
    size_t at = 0;
    for (lanes a[2], b[2]; at + sizeof a <= size; at += sizeof a) {
        memcpy(a, one + at, sizeof a);
        memcpy(b, other + at, sizeof b);
        a[0] ^= b[0];
        a[1] ^= b[1];
        memcpy(to + at, a, sizeof a);
    }
    for (; at < size; at++) {
        to[at] = one[at] ^ other[at];
    }
}

void keep_steady_bytes(char *restrict to, const char *value, const char *earlier, const char *old,
                       size_t size) {
    for (size_t at = 0; at < size; at++) {
        char now = value[at], before = old[at];
        to[at] = now == earlier[at] ? now : before;
    }
}

typedef uint64_t wide_lanes __attribute__((vector_size(32)));

/* Fletcher's sums, the second of which tells bytes that have changed places. */
static inline __attribute__((always_inline)) uint32_t sum_bytes(char *copy, const char *bytes,
                                                                size_t size) {
    wide_lanes sums = {size}, weighted = {0}, next;
    size_t at = 0;
#pragma GCC unroll 2
    for (; at + sizeof next <= size; at += sizeof next) {
        memcpy(&next, bytes + at, sizeof next);
        if (copy) {
            prefetch_line(bytes + at + PREFETCH_BYTES / 2);
            memcpy(copy + at, &next, sizeof next);
        }
        weighted += sums += next;
    }
    uint64_t rest[4] = {0}, hash = 0;
    memcpy(rest, bytes + at, size - at);
    if (copy) {
        memcpy(copy + at, rest, size - at);
    }
    for (int i = 0; i < 4; i++) {
        hash = scramble(hash ^ (sums[i] + rest[i])) + weighted[i];
    }
    return (uint32_t)scramble(hash);
}

#ifdef __x86_64__
FOR_AVX2 static uint32_t sum_bytes_avx2(char *copy, const char *bytes, size_t size) {
    return copy ? sum_bytes(copy, bytes, size) : sum_bytes(NULL, bytes, size);
}
#else
#define sum_bytes_avx2 sum_bytes
#endif

uint32_t checksum(const char *bytes, size_t size) {
    return cpu_vectors ? sum_bytes_avx2(NULL, bytes, size) : sum_bytes(NULL, bytes, size);
}

uint32_t copy_with_checksum(char *to, const char *bytes, size_t size) {
    return cpu_vectors ? sum_bytes_avx2(to, bytes, size) : sum_bytes(to, bytes, size);
}
