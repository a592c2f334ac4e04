#include "draw.h"

#include "../kernels/random.h"
#include "priority.h"

#define REJECTION_COST 64
#define DROP_COST 500
/* Each pick that is made pays for this much of the rejections, so large samples get more. */
#define PICK_CREDIT (16 * REJECTION_COST)
/* Dropping a leaf mends the sums above it, so this many empty rounds mean damage. */
#define MOST_EMPTY_ROUNDS 1000

/* Whether the pick can be sampled. What an accepted one costs is not wasted, and is refunded. */
static bool accept(struct reading *reading, struct pick *pick, bool resolve) {
    uint64_t spent = reading->effort->spent;
    bool accepted;
    if (reading->request->whole_episodes) {
        pick->ahead = 0;
        accepted = episode_resolve(reading, pick) == EPISODE_WHOLE;
    } else {
        accepted =
            resolve ? window_resolve(reading, pick) : row_is_usable(reading, pick->row, false);
    }
    if (accepted) {
        reading->effort->spent = spent - MIN(spent, PICK_CREDIT);
    }
    return accepted;
}

static inline void pick_uniform(const struct reading *reading, const uint64_t *rows_through,
                                uint64_t *random, uint64_t total, struct pick *restrict pick) {
    const struct store *store = reading->store;
    uint64_t rank = random_below(random, total);
    size_t lane = 0;
    for (size_t among = store->lane_count; among > 1; among -= among / 2) {
        lane += rows_through[lane + among / 2 - 1] <= rank ? among / 2 : 0;
    }
    const struct view *view = &reading->views[lane];
    uint64_t position = view->span.end - (rows_through[lane] - rank);
    *pick = (struct pick){locate_from(store, view->oldest, position), .ahead = 1};
}

static enum outcome draw_from_search(struct drawing *drawing, struct pick *picks, size_t count,
                                     bool resolve) {
    struct reading *reading = drawing->reading;
    const struct search *search = drawing->search;
    for (size_t made = 0, missed = 0; made < count;) {
        struct candidate candidate =
            search->candidates[random_below(&drawing->random, search->kept)];
        struct pick *pick = &picks[made];
        *pick = (struct pick){row_of_id(reading->store, candidate.id), .ahead = candidate.steps};
        if (view_has(reading, pick->row) &&
            (reading->request->whole_episodes || accept(reading, pick, resolve))) {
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
    bool searching =
        drawing->search || search_is_pending(reading->store, reading->request->whole_episodes);
    if (!resolve && !searching && all_usable) {
        for (size_t made = 0; made < count; made++) {
            pick_uniform(reading, drawing->rows_through, &random, total, &picks[made]);
        }
        drawing->random = random;
        return DONE;
    }
    /* The search begins once the rejections have cost about as much as it does. */
    uint64_t max_rejections = total + 2 * reading->request->count + MOST_PICKS;
    size_t made = 0;
    while (made < count && !searching) {
        pick_uniform(reading, drawing->rows_through, &drawing->random, total, &picks[made]);
        if (accept(reading, &picks[made], resolve)) {
            made++;
        } else {
            effort_spend(reading->effort, REJECTION_COST);
            searching =
                ++drawing->rejected > max_rejections || reading->effort->spent > EFFORT_MOST / 2;
        }
    }
    enum outcome outcome = DONE;
    if (made < count && !drawing->search) {
        outcome = search_rows(reading, &drawing->random, &drawing->search);
    }
    return made < count && outcome == DONE
               ? draw_from_search(drawing, picks + made, count - made, resolve)
               : outcome;
}

static enum outcome draw_by_priority(struct drawing *drawing, struct pick *picks, float *leaves,
                                     size_t count, bool resolve) {
    struct reading *reading = drawing->reading;
    struct store *store = reading->store;
    for (size_t made = 0, empty_rounds = 0; made < count; empty_rounds++) {
        double total = tree_total(&store->tree), masses[MOST_PICKS];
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
        tree_find(&store->tree, masses, cells, wanted);
        for (size_t i = 0; i < wanted; i++) {
            struct pick *pick = &picks[made];
            *pick = (struct pick){.ahead = 1};
            leaves[made] = store->tree.levels[0][cells[i]];
            empty_rounds = leaves[made] > 0 ? 0 : empty_rounds;
            if (leaves[made] > 0 && priority_row(store, cells[i], &pick->row) &&
                view_has(reading, pick->row) && accept(reading, pick, resolve)) {
                made++;
                continue;
            }
            /* A block that was given back and has grown again has sums, and no leaves. */
            empty_rounds = priority_drop(store, cells[i]) ? 0 : empty_rounds;
            effort_spend(reading->effort, DROP_COST);
            if (effort_is_spent(reading->effort)) {
                return UNFINISHED;
            }
        }
    }
    return DONE;
}

enum outcome draw_picks(struct drawing *drawing, struct pick *picks, float *leaves, size_t count,
                        bool resolve) {
    struct reading *reading = drawing->reading;
    if (!reading->request->weights) {
        return view_refresh(reading) ? draw_uniformly(drawing, picks, count, resolve) : CORRUPT;
    }
    enum outcome outcome = priority_lock(reading->store, reading->effort);
    if (outcome == DONE) {
        outcome = view_refresh(reading) ? draw_by_priority(drawing, picks, leaves, count, resolve)
                                        : CORRUPT;
        priority_unlock(reading->store);
    }
    return outcome;
}
