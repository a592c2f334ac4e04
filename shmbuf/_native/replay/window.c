#include "window.h"

#include "../kernels/copy.h"
#include "row_scan.h"

#include <math.h>
#include <string.h>

#define PREFETCH_STEPS 4
#define STEP_COST 12
#define SCAN_COST 24
#define REPORT_COST 200

bool view_refresh(struct reading *reading) {
    struct store *store = reading->store;
    for (size_t index = 0; index < store->lane_count; index++) {
        struct lane *lane = &store->lanes[index];
        struct view *view = &reading->views[index];
        if (!lane_span(lane, store->lane_rows, &view->span)) {
            return false;
        }
        view->oldest = locate(store, index, view->span.oldest);
        view->invalid_end = load_relaxed(&lane->invalid_end);
        view->scanned_end = load_acquire(&lane->scanned_end); /* [scanned] */
        view->bad_end = load_acquire(&lane->bad_end);         /* [verdict] */
    }
    return true;
}

bool request_is_plain(const struct store *store, const struct request *request) {
    return request->n_step == 1 && !request->length && !request->whole_episodes &&
           store->most_frames == 1 && !store->final_bytes && !store->largest_compressed;
}

static bool scan_is_clean(struct reading *reading, struct row row, bool has_verdict) {
    struct store *store = reading->store;
    bool reported = flags_at(store, row.cell) & ROW_REPORTED;
    bool clean = (has_verdict || row_is_clean(store, row)) &&
                 next_is_clean(store, row, reading->views[row.lane].span.end);
    effort_spend(reading->effort, (has_verdict ? 0 : SCAN_COST + store->row_bytes / 4) +
                                      (clean || reported ? 0 : REPORT_COST));
    return clean;
}

bool row_is_usable(struct reading *reading, struct row row, bool scan) {
    struct store *store = reading->store;
    const struct view *view = &reading->views[row.lane];
    if (row.position < view->invalid_end && flags_at(store, row.cell) & ROW_INVALID) {
        return false;
    }
    if (!reading->withholding) {
        return true;
    }
    bool has_verdict = row.position < view->scanned_end;
    bool bad =
        (has_verdict && row.position < view->bad_end && verdict_is_bad(store, row.cell)) ||
        (scan && (!has_verdict || store->final_bytes) && !scan_is_clean(reading, row, has_verdict));
    reading->met_bad |= bad;
    return !bad;
}

/* Near the start of an episode a stack is padded. Where its frames have aged out or are bad
 * instead, padding would invent data, so that step is not sampled. */
static bool resolve_behind(struct reading *reading, struct pick *pick) {
    const struct store *store = reading->store;
    size_t stacked = store->most_frames - 1, wanted = stacked + reading->request->burn_in,
           steps = 0;
    struct row row = pick->row;
    uint64_t oldest = reading->views[row.lane].span.oldest;
    bool at_start = false;
    while (steps < wanted && !(at_start = flags_at(store, row.cell) & ROW_CUT) &&
           row.position >= oldest + store->envs) {
        row = step_before(store, row);
        if (!row_is_usable(reading, row, true)) {
            break;
        }
        steps++;
    }
    pick->behind = (uint32_t)steps;
    pick->burn_in = (uint32_t)(at_start ? MIN(steps, reading->request->burn_in) : steps - stacked);
    return at_start || steps >= stacked;
}

enum successor {
    NO_NEXT,   /* a stored-once row whose next observation is missing or bad */
    STOPS,     /* the window ends with this row */
    CONTINUES, /* the env's next row follows from it, and is usable */
};

static enum successor look_ahead(struct reading *reading, struct row row, struct row *next,
                                 bool *breaks) {
    const struct store *store = reading->store;
    uint8_t flags = flags_at(store, row.cell);
    if (flags & ROW_ENDS) {
        return STOPS;
    }
    if (flags & ROW_BREAKS && store->final_bytes) {
        /* The final may be younger than the scan that found the row usable. */
        *breaks = owns_break_final(store, row) &&
                  (!reading->withholding || row_is_usable(reading, row, true));
        return *breaks ? STOPS : NO_NEXT;
    }
    *next = step_after(store, row);
    if (next->position >= reading->views[row.lane].span.end ||
        flags_at(store, next->cell) & (ROW_CUT | ROW_INVALID)) {
        return store->final_bytes ? NO_NEXT : STOPS;
    }
    if (row_is_usable(reading, *next, true)) {
        return CONTINUES;
    }
    /* A bad row still lends its observation, if that is not what is wrong with it. */
    return !store->final_bytes ||
                   checklist_passes(store->borrowed_checks, row_at(store, next->cell))
               ? STOPS
               : NO_NEXT;
}

static bool resolve_ahead(struct reading *reading, struct pick *pick) {
    const struct request *request = reading->request;
    size_t wanted = request->length ? request->length : request->n_step, steps = 0;
    struct row row = pick->row;
    enum successor successor = CONTINUES;
    pick->breaks = false;
    while (successor == CONTINUES && steps < wanted) {
        bool settled = steps + 1 == wanted && !reading->store->final_bytes;
        successor = settled ? STOPS : look_ahead(reading, row, &row, &pick->breaks);
        steps += successor != NO_NEXT;
    }
    pick->ahead = (uint32_t)steps;
    return steps > 0;
}

bool window_resolve(struct reading *reading, struct pick *pick) {
    return row_is_usable(reading, pick->row, true) && resolve_behind(reading, pick) &&
           resolve_ahead(reading, pick);
}

/* One jump in an env's observations is a reset. Jumps at step after step are a running normaliser,
 * and split no episode. */
static bool only_drifts(const struct reading *reading, struct row row) {
    const struct store *store = reading->store;
    struct span span = reading->views[row.lane].span;
    return flags_at(store, row.cell) & ROW_JUMPS &&
           (row.position < span.oldest + store->envs ||
            flags_at(store, step_before(store, row).cell) & ROW_JUMPS ||
            (row.position + store->envs < span.end &&
             flags_at(store, step_after(store, row).cell) & ROW_JUMPS));
}

enum episode episode_resolve(struct reading *reading, struct pick *pick) {
    const struct store *store = reading->store;
    if (!pick->ahead &&
        (!(flags_at(store, pick->row.cell) & ROW_STARTS) || only_drifts(reading, pick->row))) {
        return EPISODE_NONE;
    }
    struct row row = row_plus(store, pick->row, pick->ahead * store->envs);
    for (; view_has(reading, row) && pick->ahead < UINT32_MAX; row = step_after(store, row)) {
        uint8_t flags = flags_at(store, row.cell);
        if (effort_is_spent(reading->effort)) {
            return EPISODE_UNDECIDED;
        }
        effort_spend(reading->effort, STEP_COST);
        if ((pick->ahead && flags & ROW_CUT && !only_drifts(reading, row)) ||
            !row_is_usable(reading, row, true) ||
            (store->final_bytes && has_break_final(flags) && !owns_break_final(store, row))) {
            return EPISODE_NONE;
        }
        if (pick->ahead && store->final_bytes && flags & ROW_CUT &&
            !has_final(flags_at(store, step_before(store, row).cell))) {
            return EPISODE_NONE;
        }
        pick->ahead++;
        if (ends_episode(flags)) {
            return EPISODE_WHOLE;
        }
    }
    return EPISODE_NONE;
}

void window_prefetch(const struct reading *reading, const struct pick *pick) {
    const struct store *store = reading->store;
    size_t steps = MIN(pick->ahead + (store->final_bytes != 0), PREFETCH_STEPS);
    for (struct row row = pick->row; steps--; row = step_after(store, row)) {
        prefetch_row(row_at(store, row.cell), store->row_bytes);
    }
}

/* One step of a window, and how many steps before it the window holds. */
struct step {
    struct row row;
    size_t behind;
};

/* Writes the `frames` latest values of a column up to the step, oldest first. */
static void copy_frames(const struct reading *reading, const struct column *column,
                        const struct step *step, size_t frames, char *to) {
    const struct store *store = reading->store;
    struct row row = step->row;
    for (size_t age = 0; age < frames; age++) {
        char *frame = to + (frames - 1 - age) * column->size;
        if (age > step->behind && store->pad_with_zeros) {
            memset(frame, 0, column->size);
            continue;
        }
        if (age > 0 && age <= step->behind) {
            row = step_before(store, row);
        }
        read_value(reading->decoder, store, stored_in_row(store, column, row), frame);
    }
}

static double load_real(const char *at, size_t width) {
    double wide;
    float narrow;
    if (width == sizeof wide) {
        memcpy(&wide, at, sizeof wide);
        return wide;
    }
    memcpy(&narrow, at, sizeof narrow);
    return narrow;
}

/* Returns whether the value is finite as stored. */
static bool store_real(char *at, size_t width, double wide) {
    float narrow = (float)wide;
    if (width == sizeof wide) {
        memcpy(at, &wide, sizeof wide);
        return isfinite(wide);
    }
    memcpy(at, &narrow, sizeof narrow);
    return isfinite(narrow);
}

/* Finds the step at which finite rewards overflow their sum, reports it, and returns how many steps
 * come before it. A reward that is itself bad is the scan's to report. */
static size_t steps_before_overflow(const struct reading *reading, const struct column *column,
                                    size_t at, struct row row, size_t steps) {
    struct store *store = reading->store;
    double sum = 0, factor = 1;
    for (size_t k = 0; k < steps; k++, row = step_after(store, row)) {
        double reward = load_real(row_at(store, row.cell) + column->offset + at, column->width);
        struct finding found = {(uint64_t)(column - store->columns), at / column->width, 0};
        if (!isfinite(reward)) {
            break;
        }
        if (!store_real((char *)&found.bits, column->width, sum += factor * reward)) {
            report_computed(store, row, found);
            return k;
        }
        factor *= reading->request->gamma;
    }
    return steps;
}

/* Returns how many of the steps can be summed, which is all unless quarantine forbids it. */
static size_t sum_rewards(const struct reading *reading, const struct column *column,
                          struct row first, size_t steps, char *to) {
    const struct store *store = reading->store;
    size_t allowed = steps;
    for (size_t at = 0; at < column->size; at += column->width) {
        double sum = 0, factor = 1;
        struct row row = first;
        for (size_t k = 0; k < steps; k++, row = step_after(store, row)) {
            sum += factor * load_real(row_at(store, row.cell) + column->offset + at, column->width);
            factor *= reading->request->gamma;
        }
        if (!store_real(to + at, column->width, sum) && column->checked &&
            findings_wanted(store->findings)) {
            size_t finite = steps_before_overflow(reading, column, at, first, steps);
            allowed = reading->withholding ? MIN(allowed, finite) : steps;
        }
    }
    return allowed;
}

static char *item_at(const struct reading *reading, size_t column, size_t item) {
    const struct target *target = &reading->request->targets[column];
    return target->data + (ptrdiff_t)item * target->stride;
}

/* Returns `steps`, or fewer if the copy must be made again with that many. */
static size_t copy_transition(const struct reading *reading, const struct step *first, size_t steps,
                              size_t item) {
    const struct store *store = reading->store;
    struct step last = {row_plus(store, first->row, (steps - 1) * store->envs),
                        first->behind + steps - 1};
    for (size_t c = 0; c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        char *to = item_at(reading, c, item);
        if (column->role == ROLE_NEXT) {
            size_t older = column->frames - 1;
            copy_frames(reading, &store->columns[column->source], &last, older, to);
            read_value(reading->decoder, store, value_of(store, column, last.row),
                       to + older * column->size);
        } else if (column->role == ROLE_REWARD && steps > 1) {
            size_t allowed = sum_rewards(reading, column, first->row, steps, to);
            if (allowed < steps) {
                return allowed;
            }
        } else {
            copy_frames(reading, column, column->role == ROLE_FIRST ? first : &last, column->frames,
                        to);
        }
    }
    return steps;
}

static void copy_sequence(const struct reading *reading, const struct pick *pick, size_t index) {
    const struct store *store = reading->store;
    const struct request *request = reading->request;
    struct step step = {pick->row, pick->behind};
    for (size_t k = 0; k < pick->burn_in; k++, step.behind--) {
        step.row = step_before(store, step.row);
    }
    size_t total = request->burn_in + request->length;
    for (size_t t = 0, item = index * total; t < total; t++, item++) {
        bool real = t + pick->burn_in >= request->burn_in && t < request->burn_in + pick->ahead;
        request->mask[item] = real;
        if (real) {
            copy_transition(reading, &step, 1, item);
            step.row = step_after(store, step.row);
            step.behind++;
        }
        for (size_t c = 0; !real && c < store->column_count; c++) {
            memset(item_at(reading, c, item), 0, store->columns[c].size * store->columns[c].frames);
        }
    }
}

static void copy_shortening(const struct reading *reading, struct pick *pick, size_t index) {
    struct step first = {pick->row, pick->behind};
    for (size_t steps;
         (steps = copy_transition(reading, &first, pick->ahead, index)) < pick->ahead;) {
        pick->ahead = (uint32_t)MAX(steps, 1);
        pick->breaks = false;
        if (reading->decoder) {
            decoder_begin_window(reading->decoder);
        }
    }
}

void window_copy(const struct reading *reading, struct pick *pick, size_t index) {
    if (reading->decoder) {
        decoder_begin_window(reading->decoder);
    }
    if (reading->request->length) {
        copy_sequence(reading, pick, index);
    } else {
        copy_shortening(reading, pick, index);
    }
    pick->undecodable = reading->decoder && reading->decoder->failed;
}
