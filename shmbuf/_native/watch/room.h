/* How much of the limits' headroom an elastic buffer may have. Writers and the watch agree on it.
 *
 * A buffer leaves the cushion free, and a share of its own size besides. So a large buffer gives
 * way where a small one may still grow, and buffers under one limit come to equal sizes without
 * knowing of each other. It grows only with somewhat more than that to spare, so as not to flap. */
#pragma once

#include "gauges.h"

#define FAIRNESS_DIVISOR 40
#define LEAST_HYSTERESIS ((uint64_t)512 << 10)

struct cushions {
    uint64_t memory, mount;
};

/* The headroom beyond the cushion. */
static inline int64_t spare_under(const struct level *level, struct cushions cushions) {
    return (int64_t)level->headroom - (int64_t)(level->is_mount ? cushions.mount : cushions.memory);
}

/* Negative: how much a buffer of that size must give back. */
static inline int64_t room_to_stay(int64_t spare, uint64_t size) {
    return spare - (int64_t)(size / FAIRNESS_DIVISOR);
}

static inline int64_t room_to_grow(const struct level *level, struct cushions cushions,
                                   uint64_t size) {
    uint64_t cushion = level->is_mount ? cushions.mount : cushions.memory;
    int64_t room = room_to_stay(spare_under(level, cushions), size) -
                   (int64_t)MAX(cushion / 100, LEAST_HYSTERESIS);
    return room / (FAIRNESS_DIVISOR + 1) * FAIRNESS_DIVISOR;
}
