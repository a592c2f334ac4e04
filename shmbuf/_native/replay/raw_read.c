#include "raw_read.h"

#include "../disk/disk_read.h"
#include "../disk/entry_copier.h"
#include "decoder.h"
#include "priority.h"
#include "updates.h"

#include <stdlib.h>
#include <string.h>

static bool has_next(const struct store *store, struct row row, uint64_t end) {
    uint8_t flags = flags_at(store, row.cell);
    if (has_final_obs(flags)) {
        return true;
    }
    return row.position + store->envs < end && !(flags & ROW_INVALID) &&
           !(flags_at(store, step_after(store, row).cell) & (ROW_CUT | ROW_INVALID));
}

/* False if updates kept coming. */
static bool raw_copy(const struct store *store, const struct column *column, struct row row,
                     uint64_t end, size_t start, size_t size, char *to) {
    memset(to, 0, size);
    if (!column->in_row && !has_next(store, row, end)) {
        return true;
    }
    for (unsigned failures = 1; column->mutable; failures++) {
        uint64_t versions = update_versions(store, row, 1);
        memcpy(to, value_of(store, column, row).at + start, size);
        if (!updates_came(store, row, 1, versions)) {
            return true;
        }
        if (!updates_allow_retry(store, failures, size)) {
            return false;
        }
    }
    struct stored stored = value_of(store, column, row);
    if (!column->compressed) {
        memcpy(to, stored.at + start, size);
        return true;
    }
    char *value = decode_whole(store, stored);
    if (value) {
        memcpy(to, value + start, size);
    }
    free(value);
    return true;
}

static bool raw_is_bad(const struct store *store, struct row row, uint64_t end) {
    uint8_t flags = flags_at(store, row.cell);
    if (flags & ROW_INVALID || !checklist_passes(store->row_checks, row_at(store, row))) {
        return !(flags & ROW_INVALID);
    }
    const struct update_record *record = store->updates ? updated_record(store, row) : NULL;
    if (record && load_relaxed(&record->stamp) & UPDATE_IS_BAD) {
        return true;
    }
    if (!store->final_bytes || !has_next(store, row, end)) {
        return false;
    }
    return has_final_obs(flags) ? !checklist_passes(store->final_checks, final_obs_of(store, row))
                                : store->borrowed_checks_differ &&
                                      !checklist_passes(store->borrowed_checks,
                                                        row_at(store, step_after(store, row)));
}

struct row_reading {
    const struct raw_rows *rows;
    uint64_t end; /* of the lane */
};

static struct row row_wanted(const struct raw_rows *rows, size_t item) {
    return locate(rows->store, rows->lane,
                  rows->positions ? (uint64_t)rows->positions[item] : rows->position + item);
}

static bool is_there(const struct row_reading *reading, struct row row) {
    return row.position < reading->end &&
           row_is_intact(reading->rows->store, row.lane, row.position);
}

static struct steps steps_to_read(void *context, size_t item) {
    const struct row_reading *reading = context;
    const struct raw_rows *rows = reading->rows;
    const struct store *store = rows->store;
    struct row row = row_wanted(rows, item);
    if (rows->part == RAW_FLAGS || !is_there(reading, row)) {
        return (struct steps){row, 0};
    }
    bool borrows = rows->column ? !rows->column->in_row
                                : rows->part == RAW_IS_BAD && store->borrowed_checks_differ;
    return (struct steps){row, 1 + (borrows && row.position + store->envs < reading->end)};
}

/* Copies as many of the `*count` rows from this one on as lie side by side, and counts them. */
static bool copy_rows(const struct store *store, const struct raw_rows *rows, struct row row,
                      size_t *count, char *to) {
    bool whole = rows->size == store->row_bytes;
    *count = whole && !rows->positions ? MIN(*count, contiguous_bytes(store, row)) : 1;
    memcpy(to, row_at(store, row) + rows->start, *count * rows->size);
    return !store->updates || updates_apply(store, row, *count, to);
}

static enum outcome read_rows(void *context, struct store *store, size_t first, size_t end) {
    const struct row_reading *reading = context;
    const struct raw_rows *rows = reading->rows;
    CRASH_POINT("raw.rows_found");
    for (size_t item = first, count; item < end; item += count) {
        struct row row = row_wanted(rows, item);
        char *to = rows->to + item * rows->size;
        bool settled = true;
        count = 1;
        if (!is_there(reading, row) ||
            (rows->part == RAW_FINAL && !has_final_obs(flags_at(store, row.cell)))) {
            memset(to, 0, rows->size);
        } else if (rows->part == RAW_IS_BAD) {
            *to = raw_is_bad(store, row, reading->end);
        } else if (rows->part == RAW_FLAGS) {
            *to = (char)flags_at(store, row.cell);
        } else if (rows->part == RAW_FINAL) {
            memcpy(to, final_obs_of(store, row) + rows->start, rows->size);
        } else if (rows->part == RAW_ROW) {
            count = MIN(end - item, reading->end - row.position);
            settled = copy_rows(store, rows, row, &count, to);
        } else {
            settled = raw_copy(store, rows->column, row, reading->end, rows->start, rows->size, to);
        }
        if (!settled) {
            return CONTENDED;
        }
    }
    return DONE;
}

static enum outcome find_and_read_rows(void *context) {
    const struct raw_rows *rows = context;
    const struct store *store = rows->store;
    struct span span;
    if (!lane_span(&store->lanes[rows->lane], store->lane_rows, &span)) {
        return CORRUPT;
    }
    struct row_reading reading = {rows, span.end};
    return disk_read(store, &(struct row_task){rows->count, steps_to_read, read_rows, &reading},
                     rows->effort ? rows->effort : &(struct effort){0});
}

enum outcome raw_read_rows(struct raw_rows *rows) {
    return readers_run(&rows->store->readers, find_and_read_rows, rows);
}

static enum outcome read_cells(void *context) {
    const struct raw_cells *cells = context;
    const struct store *store = cells->store;
    for (size_t done = 0, count; done < cells->count; done += count) {
        struct row first = locate(store, cells->lane, cells->position + done);
        count = MIN(cells->count - done, contiguous_rows(store, first));
        char *to = cells->to + done * cells->item_bytes;
        if (!row_is_intact(store, first.lane, first.position + count - 1)) {
            memset(to, 0, count * cells->item_bytes);
            continue;
        }
        CRASH_POINT("raw.cells_found");
        if (store->shared_leaves && cells->array == (char *)store->first_tree.levels[0]) {
            priority_read_shared(store, first, count, (float *)to);
        } else {
            memcpy(to, cells->array + first.cell * cells->item_bytes, count * cells->item_bytes);
        }
    }
    return DONE;
}

enum outcome raw_read_cells(struct raw_cells *cells) {
    return readers_run(&cells->store->readers, read_cells, cells);
}

enum outcome raw_read_pending(const struct store *store, size_t lane, uint64_t end, char *to) {
    struct pending *pending = pending_of(store, lane, end);
    if (!pending) {
        bool went_on = load_relaxed(&store->lanes[lane].committed.position) != end;
        return store->final_bytes && went_on ? OVERTAKEN : STARVED;
    }
    CRASH_POINT("raw.pending_found");
    if (to) {
        memcpy(to, pending->values, store->envs * store->plain_final_bytes);
    }
    fence_acquire(); /* [pending] */
    return load_relaxed(&pending->end) == end ? DONE : OVERTAKEN;
}

struct entry_reading {
    const struct raw_records *records;
    struct effort *effort;
    struct entry_copier copier;
    size_t finals; /* that are done */
    /* How far it had come before the latest run, which may have to be repeated. */
    volatile size_t run_first, run_finals, run_bytes;
};

static struct steps step_of_record(void *context, size_t item) {
    const struct raw_records *records = ((const struct entry_reading *)context)->records;
    return (struct steps){locate(records->store, records->lane, records->position + item), 1};
}

static void copy_entries(struct entry_copier *copier, const struct store *store, struct row row,
                         bool of_row, char *copy) {
    const char *record = of_row ? row_at(store, row) : final_obs_of(store, row);
    for (size_t c = 0; c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        if (column->compressed && column->in_row == of_row) {
            uint64_t reference = copy_entry(copier, store, row.position % store->envs, row, column,
                                            reference_in(record, column));
            memcpy(copy + column->offset, &reference, sizeof reference);
        }
    }
}

static enum outcome read_entries(void *context, struct store *store, size_t first, size_t end) {
    struct entry_reading *reading = context;
    const struct raw_records *records = reading->records;
    struct entry_copier *copier = &reading->copier;
    if (first == reading->run_first) {
        reading->finals = reading->run_finals;
        copier->log.size = reading->run_bytes;
        copier->epoch++;
    }
    reading->run_first = first;
    reading->run_finals = reading->finals;
    reading->run_bytes = copier->log.size;
    CRASH_POINT("raw.entries_found");
    for (size_t item = first; item < end; reading->finals += records->has_final[item++]) {
        struct row row = step_of_record(context, item).first;
        if (!row_is_intact(store, row.lane, row.position)) {
            continue;
        }
        copier->damaged = false;
        copy_entries(copier, store, row, true, records->rows + item * store->row_bytes);
        if (records->has_final[item]) {
            copy_entries(copier, store, row, false,
                         records->finals + reading->finals * store->final_bytes);
        }
        if (copier->damaged && row_is_held(store, row.lane, row.position)) {
            return CORRUPT;
        }
    }
    return copier->log.failed ? NO_MEMORY : DONE;
}

static enum outcome read_all_entries(void *context) {
    const struct entry_reading *reading = context;
    struct row_task task = {reading->records->count, step_of_record, read_entries, context};
    return disk_read(reading->records->store, &task, reading->effort);
}

enum outcome raw_read_entries(const struct raw_records *records, struct growing *log,
                              struct effort *effort) {
    struct entry_reading reading = {records, .effort = effort};
    enum outcome outcome = entry_copier_init(&reading.copier, records->store, records->store->envs)
                               ? readers_run(&records->store->readers, read_all_entries, &reading)
                               : NO_MEMORY;
    *log = reading.copier.log;
    reading.copier.log.bytes = NULL;
    entry_copier_free(&reading.copier);
    return outcome;
}
