#include "raw_read.h"

#include "../disk/disk_read.h"
#include "../disk/entry_copier.h"
#include "decoder.h"
#include "priority.h"
#include "updates.h"

#include <stdlib.h>
#include <string.h>

static bool has_next(const struct storage *storage, struct row row, uint64_t end) {
    uint8_t flags = flags_at(storage, row.cell);
    if (has_final_obs(flags)) {
        return true;
    }
    return row.position + storage->envs < end && !(flags & ROW_INVALID) &&
           !(flags_at(storage, step_after(storage, row).cell) & (ROW_CUT | ROW_INVALID));
}

/* False if updates kept coming. */
static bool raw_copy(const struct storage *storage, const struct column *column, struct row row,
                     uint64_t end, size_t start, size_t size, char *to) {
    memset(to, 0, size);
    if (!column->in_row && !has_next(storage, row, end)) {
        return true;
    }
    for (unsigned failures = 1; column->mutable; failures++) {
        uint64_t versions = update_versions(storage, row, 1);
        memcpy(to, value_of(storage, column, row).at + start, size);
        if (!updates_came(storage, row, 1, versions)) {
            return true;
        }
        if (!updates_allow_retry(storage, failures, size)) {
            return false;
        }
    }
    struct stored stored = value_of(storage, column, row);
    if (!column->compressed) {
        memcpy(to, stored.at + start, size);
        return true;
    }
    char *value = decode_whole(storage, stored);
    if (value) {
        memcpy(to, value + start, size);
    }
    free(value);
    return true;
}

static bool raw_is_bad(const struct storage *storage, struct row row, uint64_t end) {
    uint8_t flags = flags_at(storage, row.cell);
    if (flags & ROW_INVALID || !checklist_passes(storage->row_checks, row_at(storage, row))) {
        return !(flags & ROW_INVALID);
    }
    const struct update_record *record = storage->updates ? updated_record(storage, row) : NULL;
    if (record && load_relaxed(&record->stamp) & UPDATE_IS_BAD) {
        return true;
    }
    if (!storage->final_bytes || !has_next(storage, row, end)) {
        return false;
    }
    return has_final_obs(flags)
               ? !checklist_passes(storage->final_checks, final_obs_of(storage, row))
               : storage->borrowed_checks_differ &&
                     !checklist_passes(storage->borrowed_checks,
                                       row_at(storage, step_after(storage, row)));
}

struct row_reading {
    const struct raw_rows *rows;
    uint64_t end; /* of the lane */
};

static struct row row_wanted(const struct raw_rows *rows, size_t item) {
    return locate(rows->storage, rows->lane,
                  rows->positions ? (uint64_t)rows->positions[item] : rows->position + item);
}

static bool is_there(const struct row_reading *reading, struct row row) {
    return row.position < reading->end &&
           row_is_intact(reading->rows->storage, row.lane, row.position);
}

static struct steps steps_to_read(void *context, size_t item) {
    const struct row_reading *reading = context;
    const struct raw_rows *rows = reading->rows;
    const struct storage *storage = rows->storage;
    struct row row = row_wanted(rows, item);
    if (rows->part == RAW_FLAGS || !is_there(reading, row)) {
        return (struct steps){row, 0};
    }
    bool borrows = rows->column ? !rows->column->in_row
                                : rows->part == RAW_IS_BAD && storage->borrowed_checks_differ;
    return (struct steps){row, 1 + (borrows && row.position + storage->envs < reading->end)};
}

/* Copies as many of the `*count` rows from this one on as lie side by side, and counts them. */
static bool copy_rows(const struct storage *storage, const struct raw_rows *rows, struct row row,
                      size_t *count, char *to) {
    bool whole = rows->size == storage->row_bytes;
    *count = whole && !rows->positions ? MIN(*count, contiguous_bytes(storage, row)) : 1;
    memcpy(to, row_at(storage, row) + rows->start, *count * rows->size);
    return !storage->updates || updates_apply(storage, row, *count, to);
}

static enum outcome read_rows(void *context, struct storage *storage, size_t first, size_t end) {
    const struct row_reading *reading = context;
    const struct raw_rows *rows = reading->rows;
    CRASH_POINT("raw.rows_found");
    for (size_t item = first, count; item < end; item += count) {
        struct row row = row_wanted(rows, item);
        char *to = rows->to + item * rows->size;
        bool settled = true;
        count = 1;
        if (!is_there(reading, row) ||
            (rows->part == RAW_FINAL && !has_final_obs(flags_at(storage, row.cell)))) {
            memset(to, 0, rows->size);
        } else if (rows->part == RAW_IS_BAD) {
            *to = raw_is_bad(storage, row, reading->end);
        } else if (rows->part == RAW_FLAGS) {
            *to = (char)flags_at(storage, row.cell);
        } else if (rows->part == RAW_FINAL) {
            memcpy(to, final_obs_of(storage, row) + rows->start, rows->size);
        } else if (rows->part == RAW_ROW) {
            count = MIN(end - item, reading->end - row.position);
            settled = copy_rows(storage, rows, row, &count, to);
        } else {
            settled =
                raw_copy(storage, rows->column, row, reading->end, rows->start, rows->size, to);
        }
        if (!settled) {
            return CONTENDED;
        }
    }
    return DONE;
}

static enum outcome find_and_read_rows(void *context) {
    const struct raw_rows *rows = context;
    const struct storage *storage = rows->storage;
    struct span span;
    if (!lane_span(&storage->lanes[rows->lane], storage->lane_rows, &span)) {
        return CORRUPT;
    }
    struct row_reading reading = {rows, span.end};
    return disk_read(storage, &(struct row_task){rows->count, steps_to_read, read_rows, &reading},
                     rows->effort ? rows->effort : &(struct effort){0});
}

enum outcome raw_read_rows(struct raw_rows *rows) {
    return readers_run(&rows->storage->readers, find_and_read_rows, rows);
}

static enum outcome read_cells(void *context) {
    const struct raw_cells *cells = context;
    const struct storage *storage = cells->storage;
    for (size_t done = 0, count; done < cells->count; done += count) {
        struct row first = locate(storage, cells->lane, cells->position + done);
        count = MIN(cells->count - done, contiguous_rows(storage, first));
        char *to = cells->to + done * cells->item_bytes;
        if (!row_is_intact(storage, first.lane, first.position + count - 1)) {
            memset(to, 0, count * cells->item_bytes);
            continue;
        }
        CRASH_POINT("raw.cells_found");
        if (storage->first_priorities && cells->array == (char *)storage->first_tree.levels[0]) {
            priority_read_leaves(storage, first, count, (float *)to);
        } else {
            memcpy(to, cells->array + first.cell * cells->item_bytes, count * cells->item_bytes);
        }
    }
    return DONE;
}

enum outcome raw_read_cells(struct raw_cells *cells) {
    return readers_run(&cells->storage->readers, read_cells, cells);
}

enum outcome raw_read_pending(const struct storage *storage, size_t lane, uint64_t end, char *to) {
    struct pending *pending = pending_of(storage, lane, end);
    if (!pending) {
        bool went_on = load_relaxed(&storage->lanes[lane].committed.position) != end;
        return storage->final_bytes && went_on ? OVERTAKEN : STARVED;
    }
    CRASH_POINT("raw.pending_found");
    if (to) {
        memcpy(to, pending->values, storage->envs * storage->plain_final_bytes);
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
    return (struct steps){locate(records->storage, records->lane, records->position + item), 1};
}

static void copy_entries(struct entry_copier *copier, const struct storage *storage, struct row row,
                         bool of_row, char *copy) {
    const char *record = of_row ? row_at(storage, row) : final_obs_of(storage, row);
    for (size_t c = 0; c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (column->compressed && column->in_row == of_row) {
            uint64_t reference = copy_entry(copier, storage, row.position % storage->envs, row,
                                            column, reference_in(record, column));
            memcpy(copy + column->offset, &reference, sizeof reference);
        }
    }
}

static enum outcome read_entries(void *context, struct storage *storage, size_t first, size_t end) {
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
        if (!row_is_intact(storage, row.lane, row.position)) {
            continue;
        }
        copier->damaged = false;
        copy_entries(copier, storage, row, true, records->rows + item * storage->row_bytes);
        if (records->has_final[item]) {
            copy_entries(copier, storage, row, false,
                         records->finals + reading->finals * storage->final_bytes);
        }
        if (copier->damaged && row_is_held(storage, row.lane, row.position)) {
            return CORRUPT;
        }
    }
    return copier->log.failed ? NO_MEMORY : DONE;
}

static enum outcome read_all_entries(void *context) {
    const struct entry_reading *reading = context;
    struct row_task task = {reading->records->count, step_of_record, read_entries, context};
    return disk_read(reading->records->storage, &task, reading->effort);
}

enum outcome raw_read_entries(const struct raw_records *records, struct growing *log,
                              struct effort *effort) {
    struct entry_reading reading = {records, .effort = effort};
    enum outcome outcome =
        entry_copier_init(&reading.copier, records->storage, records->storage->envs)
            ? readers_run(&records->storage->readers, read_all_entries, &reading)
            : NO_MEMORY;
    *log = reading.copier.log;
    reading.copier.log.bytes = NULL;
    entry_copier_free(&reading.copier);
    return outcome;
}
