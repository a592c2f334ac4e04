#include "row_scan.h"

#include "decoder.h"

#include <stdlib.h>

#define BLOCK_BYTES 65536

/* The mark lands on whichever row is in the cell by now. If that is a later one, the guard may have
 * passed over it in silence, so this takes the mark back and scans that row itself. */
static void unmark_successor(struct store *store, struct row marked) {
    __atomic_fetch_and(&store->flags[marked.cell], (uint8_t)~ROW_REPORTED,
                       __ATOMIC_ACQ_REL); /* [mark] */
    struct span span;
    struct row row;
    if (row_in_cell(store, marked.cell, &row) &&
        lane_span(&store->lanes[row.lane], store->lane_rows, &span) &&
        row.position >= span.oldest && row.position < span.end &&
        !(flags_at(store, row.cell) & ROW_INVALID) && row_is_clean(store, row)) {
        next_is_clean(store, row, span.end);
    }
}

static void report(struct store *store, struct row row, const struct finding *found, size_t total,
                   bool withheld) {
    if (!total || !row_is_intact(store, row.lane, row.position)) {
        return;
    }
    findings_halt_if_asked(store->findings);
    CRASH_POINT("scan.found");
    if (__atomic_fetch_or(&store->flags[row.cell], ROW_REPORTED, __ATOMIC_ACQ_REL) &
        ROW_REPORTED) { /* [mark] */
        return;
    }
    bool lapped = !row_is_intact(store, row.lane, row.position);
    struct event about = {
        .buffer = store->buffer_index, .writer = row.lane, .position = row.position};
    count_up(&store->control[QUARANTINED], withheld && findings_withhold(store->findings));
    findings_append(store->findings, store->control, about, found, total);
    if (lapped) {
        unmark_successor(store, row);
    }
}

static bool is_reported(const struct store *store, struct row row) {
    return __atomic_load_n(&store->flags[row.cell], __ATOMIC_RELAXED) & ROW_REPORTED;
}

/* A reference only says that its value is bad, so each such finding is made again from the value.
 * `holder` is the row that has the record, or whose final it is. */
static void find_in_compressed(const struct store *store, struct row holder, const char *record,
                               const struct checklist *checks, struct finding *found,
                               size_t count) {
    bool is_final = checks == store->final_checks;
    for (const struct check *check = checks->fields; check < checks->fields + checks->field_count;
         check++) {
        /* The check is the column's own, or that of a next column on its source's value. */
        const struct column *checked = &store->columns[check->field];
        bool own = is_final || (checked->in_row && checked->offset == check->offset);
        struct stored stored = {record + check->offset,
                                own ? checked : &store->columns[checked->source], holder};
        if (!count || !stored.column->compressed ||
            checklist_passes(
                &(struct checklist){1, 1, (struct check *)check, (struct check *)check}, record)) {
            continue;
        }
        char *value = checked->value_checks ? decode_whole(store, stored) : NULL;
        for (size_t i = 0; value && i < count; i++) {
            if (found[i].field == check->field) {
                checklist_collect(checked->value_checks, value, &found[i], 0, 1);
            }
        }
        free(value);
    }
}

/* Adds the record's findings to the `total` so far. */
static size_t collect(const struct store *store, struct row holder, const struct checklist *checks,
                      const char *record, struct finding *found, size_t total) {
    size_t first = MIN(total, FINDINGS_PER_RECORD);
    total = checklist_collect(checks, record, found, total, FINDINGS_PER_RECORD);
    if (store->largest_compressed) {
        find_in_compressed(store, holder, record, checks, found + first,
                           MIN(total, FINDINGS_PER_RECORD) - first);
    }
    return total;
}

/* Scans up to two records of the row, the second of which may be NULL. */
static bool records_are_clean(struct store *store, struct row row, const struct checklist *checks,
                              const char *record, const char *final) {
    if (checklist_passes(checks, record) &&
        (!final || checklist_passes(store->final_checks, final))) {
        return true;
    }
    if (!is_reported(store, row)) {
        struct finding found[FINDINGS_PER_RECORD];
        struct row holder = checks == store->borrowed_checks ? step_after(store, row) : row;
        size_t total = collect(store, holder, checks, record, found, 0);
        if (final) {
            total = collect(store, row, store->final_checks, final, found, total);
        }
        report(store, row, found, total, true);
    }
    return false;
}

bool row_is_clean(struct store *store, struct row row) {
    bool ends = store->final_bytes && flags_at(store, row.cell) & ROW_ENDS;
    return records_are_clean(store, row, store->row_checks, row_at(store, row),
                             ends ? final_obs_of(store, row) : NULL);
}

bool next_is_clean(struct store *store, struct row row, uint64_t end) {
    uint8_t flags = flags_at(store, row.cell);
    if (!store->final_bytes || flags & (ROW_ENDS | ROW_INVALID)) {
        return true;
    }
    if (flags & ROW_BREAKS) {
        return records_are_clean(store, row, store->final_checks, final_obs_of(store, row), NULL);
    }
    if (!store->borrowed_checks_differ || row.position + store->envs >= end) {
        return true;
    }
    struct row next = step_after(store, row);
    return flags_at(store, next.cell) & (ROW_CUT | ROW_INVALID) ||
           records_are_clean(store, row, store->borrowed_checks, row_at(store, next), NULL);
}

struct last_step {
    struct store *store;
    struct row first;
};

static enum outcome scan_nexts(void *context) {
    const struct last_step *step = context;
    struct store *store = step->store;
    bool held = row_is_intact(store, step->first.lane, step->first.position);
    for (size_t env = 0; held && env < store->envs; env++) {
        next_is_clean(store, row_plus(store, step->first, env), step->first.position + store->envs);
    }
    return DONE;
}

void scan_last_step(struct store *store, struct row step) {
    readers_run(&store->readers, scan_nexts, &(struct last_step){store, step});
}

void report_computed(struct store *store, struct row row, struct finding found) {
    if (!is_reported(store, row)) {
        report(store, row, &found, 1, false);
    }
}

/* A row settles where its predecessor's next observation is, so that is scanned with it. */
static void scan_block(struct store *store, struct row first, size_t count, struct span span) {
    bool all_clean =
        checklist_passes_all(store->row_checks, row_at(store, first), store->row_bytes, count);
    for (size_t i = 0; i < count; i++) {
        uint8_t flags = flags_at(store, first.cell + i);
        if (store->final_bytes && first.position + i >= span.oldest + store->envs &&
            (store->borrowed_checks_differ || flags & (ROW_CUT | ROW_INVALID))) {
            next_is_clean(store, step_before(store, row_plus(store, first, i)), span.end);
        }
        bool settled =
            flags & ROW_INVALID || (all_clean && !(store->final_bytes && flags & ROW_ENDS));
        bool bad = !settled && !row_is_clean(store, row_plus(store, first, i));
        if (bad) {
            store_release(&store->lanes[first.lane].bad_end,
                          first.position + i + 1); /* [verdict] */
        }
        __atomic_store_n(&store->verdicts[first.cell + i], bad, __ATOMIC_RELEASE); /* [verdict] */
    }
}

struct scan {
    struct store *store;
    size_t lane;
    size_t count; /* of the rows that were scanned */
    bool more;    /* whether others were seen after them */
};

static enum outcome scan_next_rows(void *context) {
    struct scan *scan = context;
    struct store *store = scan->store;
    size_t index = scan->lane;
    struct lane *lane = &store->lanes[index];
    uint64_t scanned_end = load_relaxed(&lane->scanned_end);
    struct span span;
    if (!lane_span(lane, store->lane_rows, &span) || scanned_end > span.end) {
        return CORRUPT;
    }
    uint64_t position = MAX(scanned_end, span.oldest);
    struct row first = locate(store, index, position);
    size_t most = MAX(BLOCK_BYTES / store->row_bytes, 1);
    size_t count = scan->count =
        MIN(MIN(span.end - position, most), contiguous_bytes(store, first));
    scan->more = position + count < span.end;
    if (!count) {
        return DONE;
    }
    scan_block(store, first, count, span);
    CRASH_POINT("scan.verdicts_stored");
    uint64_t intact = lane_oldest_intact(lane), end = position + count;
    uint64_t missed = MIN(MAX(intact, position), end) - scanned_end;
    store_release(&lane->scanned_end, end); /* [scanned] */
    CRASH_POINT("scan.end_moved");
    count_up(&store->control[MISSED], missed);
    count_up(&store->control[SCANNED], end - scanned_end - missed);
    return DONE;
}

enum outcome scan_ahead(struct store *store, size_t most_bytes, size_t *scanned) {
    *scanned = 0;
    for (size_t lane = 0; lane < store->lane_count; lane++) {
        /* Rows that come meanwhile wait for the next round. Following a writer row by row would
         * take from it, at each add, the cache lines of its counters and its flags. */
        struct scan scan = {store, lane, .more = true};
        for (size_t bytes = 0; scan.more && bytes < most_bytes;) {
            enum outcome outcome = readers_run(&store->readers, scan_next_rows, &scan);
            if (outcome != DONE) {
                return outcome;
            }
            *scanned += scan.count;
            bytes += scan.count * store->row_bytes;
        }
    }
    return DONE;
}
