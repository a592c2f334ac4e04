#include "codec.h"

#include "copy.h"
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

/* Fletcher's sums, the second of which tells bytes that have changed places. */
static inline __attribute__((always_inline)) uint32_t sum_bytes(char *copy, const char *bytes,
                                                                size_t size) {
    lanes sums[2] = {{size, 0}}, weighted[2] = {{0}}, next[2];
    size_t at = 0;
    for (; at + sizeof next <= size; at += sizeof next) {
        memcpy(next, bytes + at, sizeof next);
        if (copy) {
            prefetch_line(bytes + MIN(at + PREFETCH_BYTES / 2, size - 1));
            memcpy(copy + at, next, sizeof next);
        }
        weighted[0] += sums[0] += next[0];
        weighted[1] += sums[1] += next[1];
    }
    memset(next, 0, sizeof next);
    memcpy(next, bytes + at, size - at);
    if (copy) {
        memcpy(copy + at, next, size - at);
    }
    uint64_t hash = 0;
    for (int i = 0; i < 4; i++) {
        uint64_t sum = sums[i / 2][i % 2] + next[i / 2][i % 2];
        hash = scramble(hash ^ sum) + weighted[i / 2][i % 2];
    }
    return (uint32_t)scramble(hash);
}

uint32_t checksum(const char *bytes, size_t size) {
    return sum_bytes(NULL, bytes, size);
}

uint32_t copy_with_checksum(char *to, const char *bytes, size_t size) {
    return sum_bytes(to, bytes, size);
}
