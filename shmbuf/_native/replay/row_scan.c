#include "row_scan.h"

#include "../disk/disk_read.h"
#include "change_marks.h"
#include "decoder.h"

#include <stdlib.h>

#define BLOCK_BYTES 65536
#define DISK_BLOCK_BYTES (1 << 20)

/* Undoes a ROW_REPORTED that landed on a later row in the same cell. The guard may have skipped
 * that row because of the mark, so this scans it too. */
static void unmark_successor(struct storage *storage, struct row marked) {
    __atomic_fetch_and(&storage->flags[marked.cell], (uint8_t)~ROW_REPORTED,
                       __ATOMIC_ACQ_REL); /* [mark] */
    changes_mark(storage, marked.cell);
    struct span span;
    struct row row;
    if (row_in_cell(storage, marked.cell, &row) &&
        lane_span(&storage->lanes[row.lane], storage->lane_rows, &span) &&
        row.position >= span.oldest && row.position < span.end &&
        !(flags_at(storage, row.cell) & ROW_INVALID)) {
        read_and_scan_row(storage, row, span.end, SCAN_ROW | SCAN_NEXT, &(struct effort){0});
    }
}

static void report(struct storage *storage, struct row row, const struct finding *found,
                   size_t total, bool withheld) {
    if (!total || !steps_are_whole(storage, row, 1)) {
        return;
    }
    findings_halt_if_asked(storage->findings);
    CRASH_POINT("scan.found");
    if (__atomic_fetch_or(&storage->flags[row.cell], ROW_REPORTED, __ATOMIC_ACQ_REL) &
        ROW_REPORTED) { /* [mark] */
        return;
    }
    changes_mark(storage, row.cell);
    bool lapped = !row_is_intact(storage, row.lane, row.position);
    struct event about = {
        .buffer = storage->buffer_index, .writer = row.lane, .position = row.position};
    count_up(&storage->control[QUARANTINED], withheld && findings_withhold(storage->findings));
    findings_append(storage->findings, storage->control, about, found, total);
    if (lapped) {
        unmark_successor(storage, row);
    }
}

static bool is_reported(const struct storage *storage, struct row row) {
    return __atomic_load_n(&storage->flags[row.cell], __ATOMIC_RELAXED) & ROW_REPORTED;
}

/* A reference only says that its value is bad, so each such finding is made again from the value.
 * `holder` is the row that has the record, or whose final it is. */
static void find_in_compressed(const struct storage *storage, struct row holder, const char *record,
                               const struct checklist *checks, struct finding *found,
                               size_t count) {
    bool is_final = checks == storage->final_checks;
    for (const struct check *check = checks->fields; check < checks->fields + checks->field_count;
         check++) {
        /* The check is the column's own, or that of a next column on its source's value. */
        const struct column *checked = &storage->columns[check->field];
        bool own = is_final || (checked->in_row && checked->offset == check->offset);
        struct stored stored = {record + check->offset,
                                own ? checked : &storage->columns[checked->source], holder};
        if (!count || !stored.column->compressed ||
            checklist_passes(
                &(struct checklist){1, 1, (struct check *)check, (struct check *)check}, record)) {
            continue;
        }
        char *value = checked->value_checks ? decode_whole(storage, stored) : NULL;
        for (size_t i = 0; value && i < count; i++) {
            if (found[i].field == check->field) {
                checklist_collect(checked->value_checks, value, &found[i], 0, 1);
            }
        }
        free(value);
    }
}

/* Adds the record's findings to the `total` so far. */
static size_t collect(const struct storage *storage, struct row holder,
                      const struct checklist *checks, const char *record, struct finding *found,
                      size_t total) {
    size_t first = MIN(total, FINDINGS_PER_RECORD);
    total = checklist_collect(checks, record, found, total, FINDINGS_PER_RECORD);
    if (storage->largest_compressed) {
        find_in_compressed(storage, holder, record, checks, found + first,
                           MIN(total, FINDINGS_PER_RECORD) - first);
    }
    return total;
}

/* Scans up to two records of the row, the second of which may be NULL. */
static bool records_are_clean(struct storage *storage, struct row row,
                              const struct checklist *checks, const char *record,
                              const char *final) {
    if (checklist_passes(checks, record) &&
        (!final || checklist_passes(storage->final_checks, final))) {
        return true;
    }
    if (!is_reported(storage, row)) {
        struct finding found[FINDINGS_PER_RECORD];
        struct row holder = checks == storage->borrowed_checks ? step_after(storage, row) : row;
        size_t total = collect(storage, holder, checks, record, found, 0);
        if (final) {
            total = collect(storage, row, storage->final_checks, final, found, total);
        }
        report(storage, row, found, steps_are_whole(storage, holder, 1) ? total : 0, true);
    }
    return false;
}

static bool row_is_clean(struct storage *storage, struct row row) {
    bool ends = storage->final_bytes && flags_at(storage, row.cell) & ROW_ENDS;
    return records_are_clean(storage, row, storage->row_checks, row_at(storage, row),
                             ends ? final_obs_of(storage, row) : NULL);
}

static bool next_is_clean(struct storage *storage, struct row row, uint64_t end) {
    uint8_t flags = flags_at(storage, row.cell);
    if (!storage->final_bytes || flags & (ROW_ENDS | ROW_INVALID)) {
        return true;
    }
    if (flags & ROW_BREAKS) {
        return records_are_clean(storage, row, storage->final_checks, final_obs_of(storage, row),
                                 NULL);
    }
    if (!storage->borrowed_checks_differ || row.position + storage->envs >= end) {
        return true;
    }
    struct row next = step_after(storage, row);
    return flags_at(storage, next.cell) & (ROW_CUT | ROW_INVALID) ||
           records_are_clean(storage, row, storage->borrowed_checks, row_at(storage, next), NULL);
}

bool scan_row(struct storage *storage, struct row row, uint64_t end, enum scan_parts parts) {
    return (!(parts & SCAN_ROW) || row_is_clean(storage, row)) &&
           (!(parts & SCAN_NEXT) || next_is_clean(storage, row, end)) &&
           (!(parts & SCAN_LENT) ||
            checklist_passes(storage->borrowed_checks, row_at(storage, row)));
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

static enum outcome scan_single(void *context, struct storage *storage, size_t first, size_t end) {
    struct single_scan *scan = context;
    scan->clean = scan_row(storage, scan->steps.first, scan->end, scan->parts);
    return DONE;
}

bool read_and_scan_row(struct storage *storage, struct row row, uint64_t end, enum scan_parts parts,
                       struct effort *effort) {
    bool borrows =
        parts & SCAN_NEXT && storage->borrowed_checks_differ && row.position + storage->envs < end;
    if (parts == SCAN_NEXT && !borrows && !(flags_at(storage, row.cell) & ROW_BREAKS)) {
        return true;
    }
    struct single_scan scan = {{row, 1 + borrows}, end, parts, true};
    return disk_read(storage, &(struct row_task){1, steps_of_single, scan_single, &scan}, effort) !=
               DONE ||
           scan.clean;
}

struct last_step {
    struct storage *storage;
    struct row first;
};

static enum outcome scan_nexts(void *context) {
    const struct last_step *step = context;
    struct storage *storage = step->storage;
    bool held = row_is_intact(storage, step->first.lane, step->first.position);
    for (size_t env = 0; held && env < storage->envs; env++) {
        read_and_scan_row(storage, row_plus(storage, step->first, env),
                          step->first.position + storage->envs, SCAN_NEXT, &(struct effort){0});
    }
    return DONE;
}

void scan_last_step(struct storage *storage, struct row step) {
    readers_run(&storage->readers, scan_nexts, &(struct last_step){storage, step});
}

void report_computed(struct storage *storage, struct row row, struct finding found) {
    if (!is_reported(storage, row)) {
        report(storage, row, &found, 1, false);
    }
}

/* Stored once, a row decides where its predecessor's next observation lies. This tells whether that
 * observation needs a scan of its own, together with this row. */
static inline bool settles_predecessor(const struct storage *storage, uint64_t position,
                                       uint8_t flags, struct span span) {
    return storage->final_bytes && position >= span.oldest + storage->envs &&
           (storage->borrowed_checks_differ || flags & (ROW_CUT | ROW_INVALID));
}

/* A row below `bad_end` is being scanned again, as after a scan of bytes that were overwritten
 * meanwhile. A checkpoint may have saved a bad verdict for it, so even a clean one is a change. */
static void scan_block(struct storage *storage, struct row first, size_t count, struct span span) {
    word *bad_end = &storage->lanes[first.lane].bad_end;
    uint64_t rescanned_end = load_relaxed(bad_end);
    bool all_clean = checklist_passes_all(storage->row_checks, row_at(storage, first),
                                          storage->row_bytes, count);
    for (size_t i = 0; i < count; i++) {
        uint8_t flags = flags_at(storage, first.cell + i);
        if (settles_predecessor(storage, first.position + i, flags, span)) {
            next_is_clean(storage, step_before(storage, row_plus(storage, first, i)), span.end);
        }
        bool settled =
            flags & ROW_INVALID || (all_clean && !(storage->final_bytes && flags & ROW_ENDS));
        bool bad = !settled && !row_is_clean(storage, row_plus(storage, first, i));
        bool is_rescanned = first.position + i < rescanned_end;
        if (bad && !is_rescanned) {
            store_release(bad_end, first.position + i + 1); /* [verdict] */
        }
        __atomic_store_n(&storage->verdicts[first.cell + i], bad, __ATOMIC_RELEASE); /* [verdict] */
        changes_mark_range(storage, first.cell + i, bad || is_rescanned);
    }
}

struct scan {
    struct storage *storage;
    size_t lane;
    struct span span;
    struct row first;
    size_t count, bytes; /* of the rows that were scanned */
    bool more;           /* whether others were seen after them */
};

static struct steps steps_to_scan(void *context, size_t item) {
    const struct scan *scan = context;
    struct row row = row_plus(scan->storage, scan->first, item);
    return settles_predecessor(scan->storage, row.position, flags_at(scan->storage, row.cell),
                               scan->span)
               ? (struct steps){step_before(scan->storage, row), 2}
               : (struct steps){row, 1};
}

static enum outcome scan_rows(void *context, struct storage *storage, size_t item, size_t end) {
    const struct scan *scan = context;
    for (size_t count; item < end; item += count) {
        struct row row = row_plus(storage, scan->first, item);
        scan_block(storage, row, count = MIN(end - item, contiguous_bytes(storage, row)),
                   scan->span);
    }
    return DONE;
}

static enum outcome scan_next_rows(void *context) {
    struct scan *scan = context;
    struct storage *storage = scan->storage;
    size_t index = scan->lane;
    struct lane *lane = &storage->lanes[index];
    uint64_t scanned_end = load_relaxed(&lane->scanned_end);
    struct span span;
    if (!lane_span(lane, storage->lane_rows, &span) || scanned_end > span.end) {
        return CORRUPT;
    }
    uint64_t position = MAX(scanned_end, span.oldest);
    scan->span = span;
    scan->first = locate(storage, index, position);
    bool on_disk = storage->cached && !row_is_cached(storage, index, position);
    size_t each = on_disk ? MAX(storage->row_bytes, storage->plain_row_bytes) : storage->row_bytes;
    size_t most = MAX((on_disk ? DISK_BLOCK_BYTES : BLOCK_BYTES) / each, 1);
    size_t count = MIN(MIN(span.end - position, most), contiguous_rows(storage, scan->first));
    struct row_task task = {count, steps_to_scan, scan_rows, scan};
    scan->count = count = disk_read(storage, &task, &(struct effort){0}) == DONE ? count : 0;
    scan->bytes = count * each;
    scan->more = count && position + count < span.end;
    if (!count) {
        return DONE;
    }
    CRASH_POINT("scan.verdicts_stored");
    uint64_t intact = oldest_readable(storage, index), end = position + count;
    uint64_t missed = MIN(MAX(intact, position), end) - scanned_end;
    store_release(&lane->scanned_end, end); /* [scanned] */
    CRASH_POINT("scan.end_moved");
    count_up(&storage->control[MISSED], missed);
    count_up(&storage->control[SCANNED], end - scanned_end - missed);
    return DONE;
}

enum outcome scan_ahead(struct storage *storage, size_t most_bytes, size_t *scanned) {
    *scanned = 0;
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        /* Rows that come meanwhile wait for the next round. Following a writer row by row would
         * take from it, at each add, the cache lines of its counters and its flags. */
        struct scan scan = {storage, lane, .more = true};
        for (size_t bytes = 0; scan.more && bytes < most_bytes;) {
            enum outcome outcome = readers_run(&storage->readers, scan_next_rows, &scan);
            if (outcome != DONE) {
                return outcome;
            }
            *scanned += scan.count;
            bytes += scan.bytes;
        }
    }
    return DONE;
}
