#include "window.h"

#include "row_scan.h"

#define STEP_COST 12
#define SCAN_COST 24
#define REPORT_COST 200

bool view_refresh(struct reading *reading) {
    struct storage *storage = reading->storage;
    reading->retirements = load_acquire(&storage->control[RETIREMENTS]); /* [retired] */
    for (size_t index = 0; index < storage->lane_count; index++) {
        struct lane *lane = &storage->lanes[index];
        struct view *view = &reading->views[index];
        if (!lane_span(lane, storage->lane_rows, &view->span)) {
            return false;
        }
        view->invalid_end = load_relaxed(&lane->invalid_end);
        view->scanned_end = load_acquire(&lane->scanned_end); /* [scanned] */
        view->bad_end = load_acquire(&lane->bad_end);         /* [verdict] */
        view->clean = view->span;
        if (reading->withholding) {
            view->clean.oldest = MAX(view->span.oldest, view->bad_end);
            view->clean.end =
                storage->borrowed_checks_differ ? 0 : MIN(view->span.end, view->scanned_end);
        }
    }
    return true;
}

static bool parts_are_clean(struct reading *reading, struct row row, enum scan_parts parts) {
    uint64_t end = reading->views[row.lane].span.end;
    return reading->has_bytes
               ? scan_row(reading->storage, row, end, parts)
               : read_and_scan_row(reading->storage, row, end, parts, reading->effort);
}

static bool scan_is_clean(struct reading *reading, struct row row, bool has_verdict) {
    struct storage *storage = reading->storage;
    bool reported = flags_at(storage, row.cell) & ROW_REPORTED;
    bool clean = parts_are_clean(reading, row, has_verdict ? SCAN_NEXT : SCAN_ROW | SCAN_NEXT);
    effort_spend(reading->effort, (has_verdict ? 0 : SCAN_COST + storage->row_bytes / 4) +
                                      (clean || reported ? 0 : REPORT_COST));
    return clean;
}

bool row_is_usable_by_its_marks(struct reading *reading, struct row row, bool scan) {
    struct storage *storage = reading->storage;
    const struct view *view = &reading->views[row.lane];
    if (row_was_retired(reading, row)) {
        return true; /* until the caller finds that it is not intact */
    }
    if (row.position < view->invalid_end && flags_at(storage, row.cell) & ROW_INVALID) {
        return false;
    }
    if (!reading->withholding) {
        return true;
    }
    bool has_verdict = row.position < view->scanned_end;
    bool bad = (has_verdict && row.position < view->bad_end && verdict_is_bad(storage, row.cell)) ||
               (scan && (!has_verdict || storage->final_bytes) &&
                !scan_is_clean(reading, row, has_verdict));
    reading->met_bad |= bad;
    return !bad;
}

/* Near the start of an episode a stack is padded. Where its frames have aged out or are bad
 * instead, padding would invent data, so that step is not sampled. */
static bool resolve_behind(struct reading *reading, struct pick *pick) {
    const struct storage *storage = reading->storage;
    size_t stacked = storage->most_frames - 1, wanted = stacked + reading->request->burn_in,
           steps = 0;
    struct row row = pick->row;
    uint64_t oldest = reading->views[row.lane].span.oldest;
    bool at_start = false;
    while (steps < wanted && !(at_start = flags_at(storage, row.cell) & ROW_CUT) &&
           row.position >= oldest + storage->envs) {
        row = step_before(storage, row);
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

static enum successor look_ahead(struct reading *reading, struct row row, struct row *next) {
    const struct storage *storage = reading->storage;
    uint8_t flags = flags_at(storage, row.cell);
    if (flags & ROW_ENDS) {
        return STOPS;
    }
    if (flags & ROW_BREAKS && storage->final_bytes) {
        /* The final may be younger than the scan that found the row usable. */
        return !reading->withholding || row_is_usable(reading, row, true) ? STOPS : NO_NEXT;
    }
    *next = step_after(storage, row);
    if (next->position >= reading->views[row.lane].span.end ||
        flags_at(storage, next->cell) & (ROW_CUT | ROW_INVALID)) {
        return storage->final_bytes ? NO_NEXT : STOPS;
    }
    if (row_is_usable(reading, *next, true)) {
        return CONTINUES;
    }
    /* A bad row still lends its observation, if that is not what is wrong with it. */
    return !storage->final_bytes || parts_are_clean(reading, *next, SCAN_LENT) ? STOPS : NO_NEXT;
}

static bool resolve_ahead(struct reading *reading, struct pick *pick) {
    const struct request *request = reading->request;
    size_t wanted = request->length ? request->length : request->n_step, steps = 0;
    struct row row = pick->row;
    enum successor successor = CONTINUES;
    while (successor == CONTINUES && steps < wanted) {
        bool settled = steps + 1 == wanted && !reading->storage->final_bytes;
        successor = settled ? STOPS : look_ahead(reading, row, &row);
        steps += successor != NO_NEXT;
    }
    pick->ahead = (uint32_t)steps;
    return steps > 0;
}

bool window_resolve_start(struct reading *reading, struct pick *pick) {
    return row_is_usable(reading, pick->row, true) && resolve_behind(reading, pick);
}

bool window_resolve_by_steps(struct reading *reading, struct pick *pick) {
    return window_resolve_start(reading, pick) && resolve_ahead(reading, pick);
}

struct steps window_steps(const struct reading *reading, const struct pick *pick) {
    const struct storage *storage = reading->storage;
    struct steps steps = {pick->row, pick->behind + pick->ahead};
    if (pick->behind) {
        steps.first = locate(storage, pick->row.lane, window_start(storage, pick));
    }
    if (reading->borrows) {
        struct row last = row_plus(storage, pick->row, (pick->ahead - 1) * storage->envs);
        steps.count += !has_final_obs(flags_at(storage, last.cell));
    }
    return steps;
}

void window_foresee(const struct reading *reading, struct row row) {
    const struct storage *storage = reading->storage;
    const struct view *view = &reading->views[row.lane];
    struct extent extent = extent_of(reading);
    if (view_has(reading, row) &&
        (row.position + extent.after >= view->scanned_end || storage->borrowed_checks_differ ||
         flags_at(storage, row.cell) & ROW_BREAKS)) {
        size_t before = MIN(extent.before, row.position - view->span.oldest) / storage->envs;
        size_t after = MIN(extent.after, view->span.end - 1 - row.position) / storage->envs;
        struct row first = locate(storage, row.lane, row.position - before * storage->envs);
        disk_prefetch(storage, (struct steps){first, before + 1 + after}, reading->effort);
    }
}

/* One jump in an env's observations is a reset. Jumps at step after step are a running normaliser,
 * and split no episode. */
static bool only_drifts(const struct reading *reading, struct row row) {
    const struct storage *storage = reading->storage;
    struct span span = reading->views[row.lane].span;
    return storage->compares && flags_at(storage, row.cell) & ROW_JUMPS &&
           (row.position < span.oldest + storage->envs ||
            flags_at(storage, step_before(storage, row).cell) & ROW_JUMPS ||
            (row.position + storage->envs < span.end &&
             flags_at(storage, step_after(storage, row).cell) & ROW_JUMPS));
}

enum episode episode_resolve(struct reading *reading, struct pick *pick) {
    const struct storage *storage = reading->storage;
    if (!pick->ahead &&
        (!(flags_at(storage, pick->row.cell) & ROW_STARTS) || only_drifts(reading, pick->row))) {
        return EPISODE_NONE;
    }
    struct row row = row_plus(storage, pick->row, pick->ahead * storage->envs);
    for (; view_has(reading, row) && pick->ahead < UINT32_MAX; row = step_after(storage, row)) {
        uint8_t flags = flags_at(storage, row.cell);
        if (effort_is_spent(reading->effort)) {
            return EPISODE_UNDECIDED;
        }
        effort_spend(reading->effort, STEP_COST);
        if ((pick->ahead && flags & ROW_CUT && !only_drifts(reading, row)) ||
            !row_is_usable(reading, row, true)) {
            return EPISODE_NONE;
        }
        if (pick->ahead && storage->final_bytes && flags & ROW_CUT &&
            !has_final_obs(flags_at(storage, step_before(storage, row).cell))) {
            return EPISODE_NONE;
        }
        pick->ahead++;
        if (ends_episode(flags)) {
            return EPISODE_WHOLE;
        }
    }
    return EPISODE_NONE;
}
