#include "lane.h"

/* Retry limit. Only the writer's progress causes a retry, so reaching it means a corrupt lane. */
#define MOST_ATTEMPTS 1000000
#define NO_POSITION UINT64_MAX

static void counter_advance(struct counter *counter, uint64_t position, uint64_t more_invalid) {
    uint64_t old = load_relaxed(&counter->position);
    if (position <= old) {
        return;
    }
    bool second_in_use = load_relaxed(&counter->tallies[0].position) != old;
    struct tally *spare = &counter->tallies[!second_in_use];
    uint64_t invalid = load_relaxed(&counter->tallies[second_in_use].invalid) + more_invalid;
    store_relaxed(&spare->position, NO_POSITION);
    store_release(&spare->invalid, invalid); /* [tally] */
    CRASH_POINT("lane.tally_open");
    store_release(&spare->position, position); /* [tally] */
    CRASH_POINT("lane.tally_ready");
    store_release(&counter->position, position); /* [commit] */
}

static bool counter_read(struct counter *counter, uint64_t *position, uint64_t *invalid) {
    *position = load_acquire(&counter->position); /* [commit] */
    for (struct tally *tally = counter->tallies; tally < counter->tallies + 2; tally++) {
        if (load_acquire(&tally->position) == *position) { /* [tally] */
            *invalid = load_acquire(&tally->invalid);      /* [tally] */
            return load_relaxed(&tally->position) == *position;
        }
    }
    return false;
}

void lane_commit(struct lane *lane, uint64_t committed, uint64_t invalid_written) {
    if (invalid_written) {
        store_relaxed(&lane->invalid_end, committed);
    }
    counter_advance(&lane->committed, committed, invalid_written);
}

bool lane_try_raise_floor(word *floor, uint64_t seen, uint64_t position) {
    uint64_t old = floor_in(seen);
    return old >= position ||
           atomic_compare_exchange_strong_explicit(floor, &seen, seen - old + position,
                                                   memory_order_release, /* [written] */
                                                   memory_order_relaxed);
}

void lane_raise_floor(word *floor, uint64_t position) {
    while (!lane_try_raise_floor(floor, lane_floor_word(floor), position)) {
    }
}

void lane_take_back_floor(word *floor, uint64_t committed) {
    uint64_t seen = load_relaxed(floor), old;
    do {
        old = floor_in(seen);
    } while (!atomic_compare_exchange_weak_explicit(
        floor, &seen, seen - old + POSITION_LIMIT + MIN(old, committed),
        memory_order_release, /* [take back] */
        memory_order_relaxed));
}

bool lane_committed(struct lane *lane, uint64_t *end, uint64_t *invalid_ever) {
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        if (counter_read(&lane->committed, end, invalid_ever)) {
            return true;
        }
    }
    return false;
}
