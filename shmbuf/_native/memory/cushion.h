/* How much of the limits' headroom a buffer may take. Writers and the monitor use the same rule.
 *
 * A buffer leaves free the cushion, plus 1/40 of its own size. So a large buffer has to shrink
 * while a small one may still grow, and buffers under one limit come to equal sizes without knowing
 * of each other. A buffer grows only if it has somewhat more than that to spare, so that it does
 * not keep growing and shrinking. */
#pragma once

#include "limit_reader.h"

#define FAIRNESS_DIVISOR 40
#define LEAST_HYSTERESIS ((uint64_t)512 << 10)
#define SMALL_CUSHION_BYTES ((double)(1 << 30))

/* As `Cushion` in budget/growth.py. */
struct cushion_rule {
    uint64_t bytes;
    double share, small_share;
};

/* The cushion's bytes under limits on memory, and under the mount's. */
struct cushions {
    uint64_t memory, mount;
};

/* A mount that fills up kills nobody, so no more than a tenth of it is kept free for others. */
static inline uint64_t cushion_bytes(struct cushion_rule rule, uint64_t limit, bool is_mount) {
    double small = MIN(rule.small_share * (double)limit, SMALL_CUSHION_BYTES);
    uint64_t bytes = rule.bytes + (uint64_t)MAX(rule.share * (double)limit, small);
    return is_mount ? MIN(bytes, limit / 10) : bytes;
}

/* The smaller cushions for a buffer that must grow, to keep its capacity or to reach its floor. */
static inline struct cushions least_cushions(struct cushions cushions) {
    return (struct cushions){cushions.memory / 4, cushions.mount / 4};
}

static inline uint64_t cushion_under(const struct level *level, struct cushions cushions) {
    return level->source.is_mount ? cushions.mount : cushions.memory;
}

/* The headroom beyond the cushion. */
static inline int64_t spare_under(const struct level *level, struct cushions cushions) {
    return level->headroom - (int64_t)cushion_under(level, cushions);
}

/* What a buffer of that size has to spare. If it is negative, the buffer must free that much. */
static inline int64_t room_to_stay(int64_t spare, uint64_t size) {
    return spare - (int64_t)(size / FAIRNESS_DIVISOR);
}

/* The bytes by which a buffer may grow. Memory that was swapped out may be the buffer's own, so it
 * does not count as room, or the buffer would grow until the swap was full. It is no reason to drop
 * rows either, so `room_to_stay` ignores it. */
static inline int64_t room_to_grow(const struct level *level, struct cushions cushions,
                                   uint64_t size) {
    uint64_t cushion = cushion_under(level, cushions);
    uint64_t hysteresis = MAX(MAX(cushion / 100, LEAST_HYSTERESIS), MIN(level->lag, cushion / 4));
    int64_t room = room_to_stay(spare_under(level, cushions), size) -
                   (int64_t)(hysteresis + MIN(level->swapped, size));
    return room / (FAIRNESS_DIVISOR + 1) * FAIRNESS_DIVISOR;
}
