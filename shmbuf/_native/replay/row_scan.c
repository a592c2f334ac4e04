#include "row_scan.h"

#include "../disk/disk_read.h"
#include "change_marks.h"
#include "decoder.h"

#include <stdlib.h>

#define BLOCK_BYTES 65536
#define DISK_BLOCK_BYTES (1 << 20)

/* Undoes a ROW_REPORTED that landed on a later row in the same cell. The guard may have skipped
 * that row because of the mark, so this scans it too. */
static void unmark_successor(struct store *store, struct row marked) {
    __atomic_fetch_and(&store->flags[marked.cell], (uint8_t)~ROW_REPORTED,
                       __ATOMIC_ACQ_REL); /* [mark] */
    struct span span;
    struct row row;
    if (row_in_cell(store, marked.cell, &row) &&
        lane_span(&store->lanes[row.lane], store->lane_rows, &span) &&
        row.position >= span.oldest && row.position < span.end &&
        !(flags_at(store, row.cell) & ROW_INVALID)) {
        read_and_scan_row(store, row, span.end, SCAN_ROW | SCAN_NEXT, &(struct effort){0});
    }
}

static void report(struct store *store, struct row row, const struct finding *found, size_t total,
                   bool withheld) {
    if (!total || !steps_are_whole(store, row, 1)) {
        return;
    }
    findings_halt_if_asked(store->findings);
    CRASH_POINT("scan.found");
    if (__atomic_fetch_or(&store->flags[row.cell], ROW_REPORTED, __ATOMIC_ACQ_REL) &
        ROW_REPORTED) { /* [mark] */
        return;
    }
    changes_mark(store, row.cell);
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
        report(store, row, found, steps_are_whole(store, holder, 1) ? total : 0, true);
    }
    return false;
}

static bool row_is_clean(struct store *store, struct row row) {
    bool ends = store->final_bytes && flags_at(store, row.cell) & ROW_ENDS;
    return records_are_clean(store, row, store->row_checks, row_at(store, row),
                             ends ? final_obs_of(store, row) : NULL);
}

static bool next_is_clean(struct store *store, struct row row, uint64_t end) {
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

bool scan_row(struct store *store, struct row row, uint64_t end, enum scan_parts parts) {
    return (!(parts & SCAN_ROW) || row_is_clean(store, row)) &&
           (!(parts & SCAN_NEXT) || next_is_clean(store, row, end)) &&
           (!(parts & SCAN_LENT) || checklist_passes(store->borrowed_checks, row_at(store, row)));
}

struct single_scan {
    struct steps steps;
    uint64_t end;
    enum scan_parts parts;
    bool clean;
};

static struct steps steps_of_single(void *context, size_t item) {
    return ((const struct single_scan *)context)->steps;
}

static enum outcome scan_single(void *context, struct store *store, size_t first, size_t end) {
    struct single_scan *scan = context;
    scan->clean = scan_row(store, scan->steps.first, scan->end, scan->parts);
    return DONE;
}

bool read_and_scan_row(struct store *store, struct row row, uint64_t end, enum scan_parts parts,
                       struct effort *effort) {
    bool borrows =
        parts & SCAN_NEXT && store->borrowed_checks_differ && row.position + store->envs < end;
    if (parts == SCAN_NEXT && !borrows && !(flags_at(store, row.cell) & ROW_BREAKS)) {
        return true;
    }
    struct single_scan scan = {{row, 1 + borrows}, end, parts, true};
    return disk_read(store, &(struct row_task){1, steps_of_single, scan_single, &scan}, effort) !=
               DONE ||
           scan.clean;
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
        read_and_scan_row(store, row_plus(store, step->first, env),
                          step->first.position + store->envs, SCAN_NEXT, &(struct effort){0});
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

/* Stored once, a row decides where its predecessor's next observation lies. This tells whether that
 * observation needs a scan of its own, together with this row. */
static inline bool settles_predecessor(const struct store *store, uint64_t position, uint8_t flags,
                                       struct span span) {
    return store->final_bytes && position >= span.oldest + store->envs &&
           (store->borrowed_checks_differ || flags & (ROW_CUT | ROW_INVALID));
}

static void scan_block(struct store *store, struct row first, size_t count, struct span span) {
    bool all_clean =
        checklist_passes_all(store->row_checks, row_at(store, first), store->row_bytes, count);
    for (size_t i = 0; i < count; i++) {
        uint8_t flags = flags_at(store, first.cell + i);
        if (settles_predecessor(store, first.position + i, flags, span)) {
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
        changes_mark_range(store, first.cell + i, bad);
    }
}

struct scan {
    struct store *store;
    size_t lane;
    struct span span;
    struct row first;
    size_t count, bytes; /* of the rows that were scanned */
    bool more;           /* whether others were seen after them */
};

static struct steps steps_to_scan(void *context, size_t item) {
    const struct scan *scan = context;
    struct row row = row_plus(scan->store, scan->first, item);
    return settles_predecessor(scan->store, row.position, flags_at(scan->store, row.cell),
                               scan->span)
               ? (struct steps){step_before(scan->store, row), 2}
               : (struct steps){row, 1};
}

static enum outcome scan_rows(void *context, struct store *store, size_t item, size_t end) {
    const struct scan *scan = context;
    for (size_t count; item < end; item += count) {
        struct row row = row_plus(store, scan->first, item);
        scan_block(store, row, count = MIN(end - item, contiguous_bytes(store, row)), scan->span);
    }
    return DONE;
}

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
    scan->span = span;
    scan->first = locate(store, index, position);
    bool on_disk = store->cached && !row_is_cached(store, index, position);
    size_t each = on_disk ? MAX(store->row_bytes, store->plain_row_bytes) : store->row_bytes;
    size_t most = MAX((on_disk ? DISK_BLOCK_BYTES : BLOCK_BYTES) / each, 1);
    size_t count = MIN(MIN(span.end - position, most), contiguous_rows(store, scan->first));
    struct row_task task = {count, steps_to_scan, scan_rows, scan};
    scan->count = count = disk_read(store, &task, &(struct effort){0}) == DONE ? count : 0;
    scan->bytes = count * each;
    scan->more = count && position + count < span.end;
    if (!count) {
        return DONE;
    }
    CRASH_POINT("scan.verdicts_stored");
    uint64_t intact = oldest_readable(store, index), end = position + count;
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
            bytes += scan.bytes;
        }
    }
    return DONE;
}
