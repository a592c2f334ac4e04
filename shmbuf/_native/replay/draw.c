#include "draw.h"

#include "../kernels/random.h"
#include "continuity.h"
#include "priority.h"
#include "stride.h"

#include <stdlib.h>

#define REJECTION_COST 64
#define DROP_COST 500
#define PREFETCHED_TOGETHER 32
#define MOST_EARLY_BYTES (4 * CACHE_LINE)
/* Each accepted pick refunds this much effort, so a larger sample may reject more rows. */
#define PICK_CREDIT (16 * REJECTION_COST)
/* Retry limit. Each empty round repairs some sums, so reaching it means that the tree is
 * corrupt. */
#define MOST_EMPTY_ROUNDS 1000

enum fit { UNUSABLE, UNSUITED, ACCEPTED };

/* Whether the pick can be sampled. What an accepted one costs is not wasted, and is refunded. */
static inline enum fit fit_of(struct reading *reading, struct pick *pick, bool resolve) {
    const struct request *request = reading->request;
    uint64_t spent = reading->effort->spent;
    bool accepted;
    if (request->whole_episodes) {
        pick->ahead = 0;
        accepted = episode_resolve(reading, pick) == EPISODE_WHOLE;
    } else {
        accepted =
            resolve ? window_resolve(reading, pick) : row_is_usable(reading, pick->row, false);
    }
    if (!accepted) {
        return UNUSABLE;
    }
    if (request_is_choosy(request) && !sequence_suits(reading, pick)) {
        return UNSUITED;
    }
    reading->effort->spent = spent - MIN(spent, PICK_CREDIT * MAX(request->stride, 1));
    return ACCEPTED;
}

/* Counts a rejection, and tells whether those have cost about as much as a search of the rows. */
static bool gives_up(struct drawing *drawing, uint64_t rows) {
    const struct reading *reading = drawing->reading;
    effort_spend(reading->effort, REJECTION_COST);
    return ++drawing->rejected > rows + 2 * reading->request->count + MOST_PICKS ||
           reading->effort->spent > EFFORT_MOST / 2;
}

static inline size_t lane_of_rank(const uint64_t *rows_through, size_t lanes, uint64_t rank) {
    size_t lane = 0;
    for (size_t among = lanes; among > 1; among -= among / 2) {
        lane += rows_through[lane + among / 2 - 1] <= rank ? among / 2 : 0;
    }
    return lane;
}

/* The part of each row to prefetch as soon as it is drawn, so that memory is busy while the rest
 * are. With several threads there is none, since the drawing thread would stall on rows that others
 * copy. */
static struct stretch prefetched_while_drawing(const struct reading *reading) {
    size_t size = reading->threads == 1 ? MIN(reading->wanted.size, MOST_EARLY_BYTES) : 0;
    return (struct stretch){reading->wanted.offset, size};
}

/* A prefetch that misses the TLB holds up all that follows it, so several are issued together, and
 * then wait together. With `flags`, the picks' flags are prefetched too. */
static void pick_uniformly(const struct drawing *drawing, uint64_t total, struct pick *picks,
                           size_t count, bool flags) {
    const struct reading *reading = drawing->reading;
    const struct storage *storage = reading->storage;
    /* These are copies, or the compiler would read them again for each pick. */
    const struct view *views = reading->views;
    const struct pool pool = storage->block_pool;
    const struct stretch early = prefetched_while_drawing(reading);
    const uint64_t *rows_through = drawing->rows_through;
    uint64_t random = drawing->random;
    for (size_t first = 0; first < count; first += PREFETCHED_TOGETHER) {
        size_t end = MIN(first + PREFETCHED_TOGETHER, count);
        for (size_t i = first; i < end; i++) {
            uint64_t rank = random_below(&random, total);
            size_t lane = lane_of_rank(rows_through, pool.lane_count, rank);
            uint64_t position = views[lane].span.end - (rows_through[lane] - rank);
            picks[i] = (struct pick){locate_in(&pool, lane, position), .ahead = 1};
        }
        picks_place(storage, picks + first, end - first);
        for (size_t i = first; flags && i < end; i++) {
            prefetch_line((const char *)storage->flags + picks[i].row.cell);
        }
        for (size_t i = first; i < end; i++) {
            prefetch_stretch(picks[i].bytes, early);
        }
    }
}

/* `through` has the sum of the candidates' leaves up to each, or is NULL to draw uniformly. */
static size_t choose_candidate(struct drawing *drawing, const double *through) {
    size_t kept = drawing->search->kept, index = 0;
    if (!through) {
        return random_below(&drawing->random, kept);
    }
    double mass = random_fraction(&drawing->random) * through[kept - 1];
    for (size_t among = kept; among > 1; among -= among / 2) {
        index += through[index + among / 2 - 1] <= mass ? among / 2 : 0;
    }
    return index;
}

static enum outcome draw_from_search(struct drawing *drawing, const double *through,
                                     struct pick *picks, size_t count, bool resolve) {
    struct reading *reading = drawing->reading;
    for (size_t made = 0, missed = 0; made < count;) {
        struct candidate candidate =
            drawing->search->candidates[choose_candidate(drawing, through)];
        struct pick *pick = &picks[made];
        *pick = (struct pick){row_of_id(reading->storage, candidate.id), .ahead = candidate.steps};
        if (view_has(reading, pick->row) &&
            (reading->request->whole_episodes || fit_of(reading, pick, resolve) == ACCEPTED)) {
            made++;
            missed = 0;
        } else if (++missed > MOST_PICKS) {
            return OVERTAKEN;
        }
    }
    return DONE;
}

static enum outcome draw_uniformly(struct drawing *drawing, struct pick *picks, size_t count,
                                   bool resolve) {
    struct reading *reading = drawing->reading;
    uint64_t total = 0;
    bool all_usable = true;
    for (size_t lane = 0; lane < reading->storage->lane_count; lane++) {
        const struct view *view = &reading->views[lane];
        total += view->span.end - view->span.oldest;
        all_usable &= MAX(view->invalid_end, view->bad_end) <= view->span.oldest;
        drawing->rows_through[lane] = total;
    }
    if (!total) {
        return STARVED;
    }
    bool searching = drawing->search || search_is_pending(reading);
    if (!resolve && !searching && all_usable) {
        pick_uniformly(drawing, total, picks, count, false);
        random_skip(&drawing->random, count);
        return DONE;
    }
    size_t made = 0;
    const struct extent extent = extent_of(reading);
    const struct view *views = reading->views;
    /* In these cases a window whose flags are all clear can be accepted with no further checks. */
    bool quick =
        resolve && !reading->request->whole_episodes && !request_is_choosy(reading->request);
    while (made < count && !searching) {
        /* All that are missing are drawn before any is judged, so that their flags arrive together.
         */
        size_t first = made, judged = made;
        pick_uniformly(drawing, total, picks + first, count - first, true);
        for (size_t i = first; resolve && may_scan_on_disk(reading) && i < count; i++) {
            window_foresee(reading, picks[i].row);
        }
        for (; judged < count && !searching; judged++) {
            struct pick *pick = &picks[judged];
            if (!(quick && !reading->effort->spent &&
                  window_resolve_by_flags(&extent, views[pick->row.lane].clean, pick)) &&
                fit_of(reading, pick, resolve) != ACCEPTED) {
                searching = gives_up(drawing, total);
            } else if (made++ != judged) {
                picks[made - 1] = *pick;
            }
        }
        random_skip(&drawing->random, judged - first);
    }
    enum outcome outcome = DONE;
    if (made < count && !drawing->search) {
        outcome = search_rows(reading, &drawing->random, &drawing->search);
    }
    return made < count && outcome == DONE
               ? draw_from_search(drawing, NULL, picks + made, count - made, resolve)
               : outcome;
}

static float leaf_of(const struct reading *reading, struct row row) {
    const struct storage *storage = reading->storage;
    bool has_leaf = view_has(reading, row) && row.position < storage->leaf_cursors[row.lane].end;
    return has_leaf ? storage->tree.levels[0][row.cell] : 0;
}

/* For when the rows that suit the request have next to none of the tree's mass. */
static enum outcome draw_from_search_by_priority(struct drawing *drawing, struct pick *picks,
                                                 float *leaves, size_t count) {
    struct reading *reading = drawing->reading;
    enum outcome outcome =
        drawing->search ? DONE : search_rows(reading, &drawing->random, &drawing->search);
    if (outcome != DONE) {
        return outcome;
    }
    const struct search *search = drawing->search;
    double *through = malloc(search->kept * sizeof *through), total = 0;
    if (!through) {
        return NO_MEMORY;
    }
    struct cleanup cleanup;
    cleanup_push(&cleanup, free, through);
    for (size_t i = 0; i < search->kept; i++) {
        through[i] = total +=
            leaf_of(reading, row_of_id(reading->storage, search->candidates[i].id));
    }
    outcome = total > 0 ? draw_from_search(drawing, through, picks, count, true) : STARVED;
    for (size_t i = 0; outcome == DONE && i < count; i++) {
        leaves[i] = leaf_of(reading, picks[i].row);
    }
    cleanup_pop(&cleanup);
    free(through);
    return outcome;
}

static uint64_t rows_in_view(const struct reading *reading) {
    uint64_t rows = 0;
    for (size_t lane = 0; lane < reading->storage->lane_count; lane++) {
        rows += reading->views[lane].span.end - reading->views[lane].span.oldest;
    }
    return rows;
}

static enum outcome draw_by_priority(struct drawing *drawing, struct pick *picks, float *leaves,
                                     size_t count, bool resolve) {
    struct reading *reading = drawing->reading;
    struct storage *storage = reading->storage;
    bool choosy = request_is_choosy(reading->request);
    bool searching = choosy && (drawing->search || search_is_pending(reading));
    uint64_t rows = choosy ? rows_in_view(reading) : 0;
    for (size_t made = 0, empty_rounds = 0; made < count; empty_rounds++) {
        if (searching) {
            return draw_from_search_by_priority(drawing, picks + made, leaves + made, count - made);
        }
        double total = tree_total(&storage->tree), masses[MOST_PICKS];
        size_t cells[MOST_PICKS], wanted = count - made;
        if (total == 0) {
            return reading->withholding ? search_rows(reading, &drawing->random, NULL) : STARVED;
        }
        if (!(total > 0) || empty_rounds > MOST_EMPTY_ROUNDS) {
            return CORRUPT;
        }
        for (size_t i = 0; i < wanted; i++) {
            masses[i] = random_fraction(&drawing->random) * total;
        }
        tree_find(&storage->tree, masses, cells, wanted);
        for (size_t i = 0; resolve && may_scan_on_disk(reading) && i < wanted; i++) {
            struct row row;
            if (priority_row(storage, cells[i], &row)) {
                window_foresee(reading, row);
            }
        }
        for (size_t i = 0; i < wanted && !searching; i++) {
            struct pick *pick = &picks[made];
            *pick = (struct pick){.ahead = 1};
            leaves[made] = storage->tree.levels[0][cells[i]];
            empty_rounds = leaves[made] > 0 ? 0 : empty_rounds;
            bool held = leaves[made] > 0 && priority_row(storage, cells[i], &pick->row) &&
                        view_has(reading, pick->row);
            picks_place(storage, pick, 1);
            enum fit fit = held ? fit_of(reading, pick, resolve) : UNUSABLE;
            if (fit != UNUSABLE) {
                made += fit == ACCEPTED;
                searching = fit == UNSUITED && gives_up(drawing, rows);
                continue;
            }
            /* A block that was given back and has grown again has sums, and no leaves. */
            empty_rounds = priority_drop(storage, cells[i]) ? 0 : empty_rounds;
            effort_spend(reading->effort, DROP_COST);
            if (effort_is_spent(reading->effort)) {
                return UNFINISHED;
            }
        }
    }
    return DONE;
}

static enum outcome look_at_lanes(struct reading *reading) {
    return !view_refresh(reading) ? CORRUPT : windows_are_disjoint(reading) ? DISJOINT : DONE;
}

enum outcome draw_picks(struct drawing *drawing, struct pick *picks, float *leaves, size_t count,
                        bool resolve) {
    struct reading *reading = drawing->reading;
    enum outcome outcome;
    if (!reading->request->weights) {
        outcome = look_at_lanes(reading);
        return outcome == DONE ? draw_uniformly(drawing, picks, count, resolve) : outcome;
    }
    if ((outcome = priority_lock(reading->storage, reading->effort)) == DONE) {
        if ((outcome = look_at_lanes(reading)) == DONE) {
            outcome = draw_by_priority(drawing, picks, leaves, count, resolve);
        }
        priority_unlock(reading->storage);
    }
    return outcome;
}
