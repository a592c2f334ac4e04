#include "draw.h"

#include "priority.h"
#include "random.h"

#include <stdlib.h>

#define CENSUS_ROOM 65536

struct candidate {
    size_t lane;
    uint64_t position;
};

static bool accept(struct reading *reading, struct pick *pick, bool resolve) {
    return resolve ? window_resolve(reading, pick)
                   : row_is_usable(reading, pick->lane, pick->position, pick->cell, false);
}

static bool place(const struct reading *reading, struct candidate row, struct pick *pick) {
    *pick = (struct pick){.position = row.position, .lane = (uint32_t)row.lane, .ahead = 1};
    pick->cell = cell_of(reading->store, row.lane, row.position);
    struct span span = reading->views[row.lane].span;
    return row.position >= span.oldest && row.position < span.end;
}

/* A clean row that only lacks its successor or its episode's end is a reason to wait. */
static enum outcome nothing_usable(struct reading *reading) {
    for (size_t lane = 0; reading->withholding && lane < reading->store->lane_count; lane++) {
        struct span span = reading->views[lane].span;
        for (uint64_t position = span.oldest; position < span.end; position++) {
            if (row_is_usable(reading, lane, position, cell_of(reading->store, lane, position),
                              true)) {
                return STARVED;
            }
        }
    }
    return reading->met_bad ? ALL_BAD : STARVED;
}

static inline void pick_blindly(const struct reading *reading, const uint64_t *rows_through,
                                uint64_t *random, uint64_t total, struct pick *restrict pick) {
    const struct store *store = reading->store;
    uint64_t rank = random_below(random, total);
    size_t lane = 0;
    for (size_t among = store->lane_count; among > 1; among -= among / 2) {
        lane += rows_through[lane + among / 2 - 1] <= rank ? among / 2 : 0;
    }
    const struct view *view = &reading->views[lane];
    uint64_t position = view->span.end - (rows_through[lane] - rank);
    size_t cell = view->oldest_cell + (position - view->span.oldest);
    cell -= cell >= (lane + 1) * store->capacity ? store->capacity : 0;
    *pick = (struct pick){.position = position, .cell = cell, .lane = (uint32_t)lane, .ahead = 1};
}

/* Visits every row, and keeps the usable ones or a uniform sample of them. */
static enum outcome take_census(struct drawing *drawing) {
    struct reading *reading = drawing->reading;
    if (!(drawing->census = malloc(CENSUS_ROOM * sizeof *drawing->census))) {
        return NO_MEMORY;
    }
    uint64_t usable = 0;
    for (size_t lane = 0; lane < reading->store->lane_count; lane++) {
        struct span span = reading->views[lane].span;
        for (struct candidate row = {lane, span.oldest}; row.position < span.end; row.position++) {
            struct pick pick;
            if (place(reading, row, &pick) && window_resolve(reading, &pick)) {
                uint64_t at =
                    usable < CENSUS_ROOM ? usable : random_below(&drawing->random, usable + 1);
                if (at < CENSUS_ROOM) {
                    drawing->census[at] = row;
                }
                usable++;
            }
        }
    }
    drawing->census_size = MIN(usable, CENSUS_ROOM);
    drawing->rejected = 0;
    return usable ? DONE : nothing_usable(reading);
}

static enum outcome draw_uniformly(struct drawing *drawing, struct pick *picks, size_t count,
                                   bool resolve) {
    struct reading *reading = drawing->reading;
    uint64_t total = 0, random = drawing->random;
    bool all_usable = true;
    for (size_t lane = 0; lane < reading->store->lane_count; lane++) {
        const struct view *view = &reading->views[lane];
        total += view->span.end - view->span.oldest;
        all_usable &= MAX(view->invalid_end, view->bad_end) <= view->span.oldest;
        drawing->rows_through[lane] = total;
    }
    if (!total) {
        return STARVED;
    }
    if (!resolve && !drawing->census && all_usable) {
        for (size_t made = 0; made < count; made++) {
            pick_blindly(reading, drawing->rows_through, &random, total, &picks[made]);
        }
        drawing->random = random;
        return DONE;
    }
    /* A census is taken once the misses have cost about as much as it does. */
    uint64_t patience = total + 2 * reading->request->count + MOST_PICKS;
    for (size_t made = 0; made < count;) {
        bool placed = true;
        if (drawing->census) {
            size_t chosen = random_below(&drawing->random, drawing->census_size);
            placed = place(reading, drawing->census[chosen], &picks[made]);
        } else {
            pick_blindly(reading, drawing->rows_through, &drawing->random, total, &picks[made]);
        }
        if (placed && accept(reading, &picks[made], resolve)) {
            made++;
        } else if (++drawing->rejected > patience) {
            enum outcome outcome = drawing->census ? OVERTAKEN : take_census(drawing);
            if (outcome != DONE) {
                return outcome;
            }
        }
    }
    return DONE;
}

static enum outcome draw_by_priority(struct drawing *drawing, struct pick *picks, float *leaves,
                                     size_t count, bool resolve) {
    struct reading *reading = drawing->reading;
    struct store *store = reading->store;
    /* Each miss clears a leaf, so more rounds than leaves mean that the sums are damaged. */
    for (size_t made = 0, rounds = 0; made < count; rounds++) {
        float total = tree_total(&store->tree), masses[MOST_PICKS];
        size_t cells[MOST_PICKS], wanted = count - made;
        if (total == 0) {
            return nothing_usable(reading);
        }
        if (!(total > 0) || rounds > store->tree.sizes[0] + MOST_PICKS) {
            return CORRUPT;
        }
        for (size_t i = 0; i < wanted; i++) {
            masses[i] = (float)(random_fraction(&drawing->random) * total);
        }
        tree_find(&store->tree, masses, cells, wanted);
        for (size_t i = 0; i < wanted; i++) {
            struct candidate row = {.lane = cells[i] / store->capacity};
            leaves[made] = store->tree.levels[0][cells[i]];
            if (leaves[made] > 0 && priority_position(store, cells[i], &row.position) &&
                place(reading, row, &picks[made]) && accept(reading, &picks[made], resolve)) {
                made++;
            } else {
                priority_drop(store, cells[i]);
            }
        }
    }
    return DONE;
}

enum outcome draw_picks(struct drawing *drawing, struct pick *picks, float *leaves, size_t count,
                        bool resolve) {
    struct store *store = drawing->reading->store;
    if (!drawing->reading->request->weights) {
        return view_refresh(drawing->reading) ? draw_uniformly(drawing, picks, count, resolve)
                                              : CORRUPT;
    }
    pthread_mutex_lock(&store->tree_mutex);
    enum outcome outcome = priority_catch_up(store) && view_refresh(drawing->reading)
                               ? draw_by_priority(drawing, picks, leaves, count, resolve)
                               : CORRUPT;
    pthread_mutex_unlock(&store->tree_mutex);
    return outcome;
}
