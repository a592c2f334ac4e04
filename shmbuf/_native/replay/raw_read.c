#include "raw_read.h"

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

static enum outcome read_rows(void *context) {
    const struct raw_rows *rows = context;
    const struct store *store = rows->store;
    struct span span;
    if (!lane_span(&store->lanes[rows->lane], store->lane_rows, &span)) {
        return CORRUPT;
    }
    CRASH_POINT("raw.rows_found");
    char *to = rows->to;
    for (size_t i = 0; i < rows->count; i++, to += rows->size) {
        struct row row = locate(store, rows->lane, (uint64_t)rows->positions[i]);
        if (row.position >= span.end || !row_is_intact(store, row.lane, row.position)) {
            memset(to, 0, rows->size);
        } else if (rows->part == RAW_IS_BAD) {
            *to = raw_is_bad(store, row, span.end);
        } else if (rows->part == RAW_FLAGS) {
            *to = (char)flags_at(store, row.cell);
        } else if (!raw_copy(store, rows->column, row, span.end, rows->start, rows->size, to)) {
            return CONTENDED;
        }
    }
    return DONE;
}

enum outcome raw_read_rows(struct raw_rows *rows) {
    return readers_run(&rows->store->readers, read_rows, rows);
}

static enum outcome read_cells(void *context) {
    const struct raw_cells *cells = context;
    const struct store *store = cells->store;
    for (size_t done = 0, count; done < cells->count; done += count) {
        struct row first = locate(store, cells->lane, cells->position + done);
        count = MIN(cells->count - done, contiguous_bytes(store, first));
        char *to = cells->to + done * cells->size;
        if (!row_is_intact(store, first.lane, first.position + count - 1)) {
            memset(to, 0, count * cells->size);
            continue;
        }
        CRASH_POINT("raw.cells_found");
        if (store->shared_leaves && cells->array == (char *)store->first_tree.levels[0]) {
            priority_read_shared(store, first, count, (float *)to);
            continue;
        }
        size_t cell =
            array_is_cached(store, cells->array) ? cached_row(store, first).cell : first.cell;
        memcpy(to, cells->array + cell * cells->item_bytes + cells->start, count * cells->size);
        if (store->updates && cells->array == store->rows &&
            !updates_apply(store, first, count, to)) {
            return CONTENDED;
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

static enum outcome read_spans(void *context) {
    const struct raw_spans *spans = context;
    size_t skipped = spans->skipped, done = 0;
    bool held = row_is_intact(spans->store, spans->lane, spans->position);
    CRASH_POINT("raw.spans_found");
    for (size_t i = 0; held && i < spans->count && done < spans->size; i++) {
        size_t start = (size_t)spans->starts[i], size = (size_t)spans->sizes[i];
        size_t passed = MIN(skipped, size), taken = MIN(size - passed, spans->size - done);
        if (start <= spans->store->log_bytes && size <= spans->store->log_bytes - start) {
            memcpy(spans->to + done, spans->store->log + start + passed, taken);
        } else {
            memset(spans->to + done, 0, taken);
        }
        skipped -= passed;
        done += taken;
    }
    memset(spans->to + done, 0, spans->size - done);
    return DONE;
}

enum outcome raw_read_spans(struct raw_spans *spans) {
    return readers_run(&spans->store->readers, read_spans, spans);
}
