/* SplitMix64: one word of state, so that every call can have a generator of its own. */
#pragma once

#include <stdint.h>

static inline uint64_t scramble(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
    return bits ^ (bits >> 31);
}

static inline void random_skip(uint64_t *state, uint64_t draws) {
    *state += draws * UINT64_C(0x9e3779b97f4a7c15);
}

static inline uint64_t random_bits(uint64_t *state) {
    random_skip(state, 1);
    return scramble(*state);
}

/* A uniform number below `bound`, with a bias under bound / 2^64. */
static inline uint64_t random_below(uint64_t *state, uint64_t bound) {
    return (uint64_t)((unsigned __int128)random_bits(state) * bound >> 64);
}

static inline double random_fraction(uint64_t *state) {
    return (double)(random_bits(state) >> 11) * 0x1p-53;
}
