#include "window.h"

#include "copy.h"
#include "vouch.h"

#include <string.h>

#define PREFETCH_STEPS 4

bool view_refresh(struct reading *reading) {
    struct store *store = reading->store;
    for (size_t index = 0; index < store->lane_count; index++) {
        struct lane *lane = &store->lanes[index];
        struct view *view = &reading->views[index];
        if (!lane_span(lane, store->capacity, &view->span)) {
            return false;
        }
        view->oldest_cell = cell_of(store, index, view->span.oldest);
        view->invalid_end = load_relaxed(&lane->invalid_end);
        view->vouched = load_acquire(&lane->vouched); /* [vouched] */
        view->bad_end = load_acquire(&lane->bad_end); /* [verdict] */
    }
    return true;
}

bool request_is_plain(const struct store *store, const struct request *request) {
    return request->n_step == 1 && !request->length && !request->whole_episodes &&
           store->most_frames == 1 && !store->final_bytes;
}

bool row_is_usable(struct reading *reading, size_t lane, uint64_t position, size_t cell,
                   bool scan) {
    struct store *store = reading->store;
    const struct view *view = &reading->views[lane];
    if (position < view->invalid_end && flags_at(store, cell) & ROW_INVALID) {
        return false;
    }
    if (!reading->withholding) {
        return true;
    }
    bool bad = position < view->vouched ? position < view->bad_end && verdict_is_bad(store, cell)
                                        : scan && !row_is_clean(store, lane, position, cell);
    reading->met_bad |= bad;
    return !bad;
}

/* Near the start of an episode a stack is padded. Where its frames have aged out or are bad
 * instead, padding would invent data, so that step is not sampled. */
static bool resolve_behind(struct reading *reading, struct pick *pick) {
    const struct store *store = reading->store;
    size_t stacked = store->most_frames - 1, wanted = stacked + reading->request->burn_in;
    size_t cell = pick->cell, steps = 0;
    uint64_t position = pick->position, oldest = reading->views[pick->lane].span.oldest;
    bool at_start = false;
    while (steps < wanted && !(at_start = flags_at(store, cell) & ROW_CUT) &&
           position >= oldest + store->envs) {
        position -= store->envs;
        cell = cell_before(store, pick->lane, cell);
        if (!row_is_usable(reading, pick->lane, position, cell, true)) {
            break;
        }
        steps++;
    }
    pick->behind = (uint32_t)steps;
    pick->burn_in = (uint32_t)(at_start ? MIN(steps, reading->request->burn_in) : steps - stacked);
    return at_start || steps >= stacked;
}

static bool resolve_ahead(struct reading *reading, struct pick *pick) {
    const struct store *store = reading->store;
    const struct request *request = reading->request;
    size_t wanted = request->whole_episodes ? UINT32_MAX - 1
                                            : (request->length ? request->length : request->n_step);
    /* Stored once, the last step's next observation is in the row after it. */
    size_t borrowed = store->final_bytes != 0, cell = pick->cell, steps = 1;
    uint64_t position = pick->position, end = reading->views[pick->lane].span.end;
    bool ended;
    while (!(ended = flags_at(store, cell) & ROW_ENDS) && steps < wanted + borrowed) {
        position += store->envs;
        cell = cell_after(store, pick->lane, cell);
        if (position >= end || flags_at(store, cell) & ROW_CUT ||
            !row_is_usable(reading, pick->lane, position, cell, true)) {
            break;
        }
        steps++;
    }
    pick->ahead = (uint32_t)MIN(ended ? steps : steps - borrowed, wanted);
    return request->whole_episodes ? ended : pick->ahead > 0;
}

bool window_resolve(struct reading *reading, struct pick *pick) {
    if (reading->request->whole_episodes && !(flags_at(reading->store, pick->cell) & ROW_STARTS)) {
        return false;
    }
    return row_is_usable(reading, pick->lane, pick->position, pick->cell, true) &&
           resolve_behind(reading, pick) && resolve_ahead(reading, pick);
}

void window_prefetch(const struct reading *reading, const struct pick *pick) {
    const struct store *store = reading->store;
    size_t cell = pick->cell, steps = pick->ahead + (store->final_bytes != 0);
    for (size_t step = 0; step < MIN(steps, PREFETCH_STEPS); step++) {
        prefetch_row(row_at(store, cell), store->row_bytes);
        cell = cell_after(store, pick->lane, cell);
    }
}

/* One step of a window, and how many steps before it the window holds. */
struct step {
    size_t lane, cell, behind;
};

static const char *next_value(const struct store *store, const struct column *column,
                              struct step step) {
    if (column->in_row) {
        return row_at(store, step.cell) + column->offset;
    }
    if (flags_at(store, step.cell) & ROW_ENDS) {
        return final_of(store, step.lane, step.cell) + column->offset;
    }
    return row_at(store, cell_after(store, step.lane, step.cell)) +
           store->columns[column->source].offset;
}

/* Writes the `frames` latest values of a column up to the step, oldest first. */
static void copy_frames(const struct store *store, const struct column *column, struct step step,
                        size_t frames, char *to) {
    for (size_t age = 0; age < frames; age++) {
        char *frame = to + (frames - 1 - age) * column->size;
        if (age > step.behind && store->pad_with_zeros) {
            memset(frame, 0, column->size);
            continue;
        }
        if (age > 0 && age <= step.behind) {
            step.cell = cell_before(store, step.lane, step.cell);
        }
        copy_one(frame, row_at(store, step.cell) + column->offset, column->size);
    }
}

static void sum_rewards(const struct reading *reading, const struct column *column,
                        struct step first, size_t steps, char *to) {
    const struct store *store = reading->store;
    for (size_t at = 0; at < column->size; at += column->width) {
        double sum = 0, factor = 1, wide;
        float narrow;
        for (size_t k = 0, cell = first.cell; k < steps; k++) {
            const char *reward = row_at(store, cell) + column->offset + at;
            if (column->width == sizeof narrow) {
                memcpy(&narrow, reward, sizeof narrow);
                wide = narrow;
            } else {
                memcpy(&wide, reward, sizeof wide);
            }
            sum += factor * wide;
            factor *= reading->request->gamma;
            cell = cell_after(store, first.lane, cell);
        }
        narrow = (float)sum;
        memcpy(to + at, column->width == sizeof narrow ? (void *)&narrow : (void *)&sum,
               column->width);
    }
}

static char *item_at(const struct reading *reading, size_t column, size_t item) {
    const struct target *target = &reading->request->targets[column];
    return target->data + (ptrdiff_t)item * target->stride;
}

static void copy_transition(const struct reading *reading, struct step first, size_t steps,
                            size_t item) {
    const struct store *store = reading->store;
    struct step last = first;
    for (size_t k = 1; k < steps; k++, last.behind++) {
        last.cell = cell_after(store, last.lane, last.cell);
    }
    for (size_t c = 0; c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        char *to = item_at(reading, c, item);
        if (column->role == ROLE_NEXT) {
            size_t older = column->frames - 1;
            copy_frames(store, &store->columns[column->source], last, older, to);
            copy_one(to + older * column->size, next_value(store, column, last), column->size);
        } else if (column->role == ROLE_REWARD && steps > 1) {
            sum_rewards(reading, column, first, steps, to);
        } else {
            copy_frames(store, column, column->role == ROLE_FIRST ? first : last, column->frames,
                        to);
        }
    }
}

static void copy_sequence(const struct reading *reading, const struct pick *pick, size_t index) {
    const struct store *store = reading->store;
    const struct request *request = reading->request;
    struct step step = {pick->lane, pick->cell, pick->behind};
    for (size_t k = 0; k < pick->burn_in; k++, step.behind--) {
        step.cell = cell_before(store, step.lane, step.cell);
    }
    size_t total = request->burn_in + request->length;
    for (size_t t = 0, item = index * total; t < total; t++, item++) {
        bool real = t + pick->burn_in >= request->burn_in && t < request->burn_in + pick->ahead;
        request->mask[item] = real;
        if (real) {
            copy_transition(reading, step, 1, item);
            step.cell = cell_after(store, step.lane, step.cell);
            step.behind++;
        }
        for (size_t c = 0; !real && c < store->column_count; c++) {
            memset(item_at(reading, c, item), 0, store->columns[c].size * store->columns[c].frames);
        }
    }
}

void window_copy(const struct reading *reading, const struct pick *pick, size_t index) {
    if (reading->request->length) {
        copy_sequence(reading, pick, index);
    } else {
        copy_transition(reading, (struct step){pick->lane, pick->cell, pick->behind}, pick->ahead,
                        index);
    }
}
