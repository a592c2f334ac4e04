/* Comparing each row's observation with the next observation of its env's previous row. */
#pragma once

#include "../shared.h"

struct source {
    const char *data;
    ptrdiff_t stride;
};

static inline const char *source_row(const struct source *source, size_t row) {
    return source->data + (ptrdiff_t)row * source->stride;
}

static inline struct source source_from(struct source source, size_t row) {
    return (struct source){source_row(&source, row), source.stride};
}

/* A column such as obs, and the later one, such as next_obs, that says what it will be. */
struct pair {
    size_t earlier, later;               /* columns */
    size_t earlier_offset, later_offset; /* in a packed row */
    size_t size;
    char *expected; /* each env's latest value of the later column */
};

/* Row i of a run of whole steps belongs to env i % envs. */
struct comparison {
    struct pair *pairs;
    size_t pair_count, envs;
    uint8_t *differs; /* for each row of the run; comparing only ever sets one */
};

/* Compares `count` rows from row `first` of the run on, at which both sources start, and updates
 * what is expected. */
void compare_pair(const struct comparison *comparison, const struct pair *pair,
                  struct source earlier, struct source later, size_t first, size_t count);
