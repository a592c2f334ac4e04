#include "raw_read.h"

#include "decoder.h"
#include "updates.h"

#include <stdlib.h>
#include <string.h>

static bool has_next(const struct store *store, struct row row, uint64_t end) {
    uint8_t flags = flags_at(store, row.cell);
    if (has_final(flags)) {
        return true;
    }
    return row.position + store->envs < end && !(flags & ROW_INVALID) &&
           !(flags_at(store, step_after(store, row).cell) & (ROW_CUT | ROW_INVALID));
}

bool raw_copy(const struct store *store, const struct column *column, struct row row, uint64_t end,
              size_t start, size_t size, char *to) {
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

bool raw_is_bad(const struct store *store, struct row row, uint64_t end) {
    uint8_t flags = flags_at(store, row.cell);
    if (flags & ROW_INVALID || !checklist_passes(store->row_checks, row_at(store, row.cell))) {
        return !(flags & ROW_INVALID);
    }
    const struct update_record *record = store->updates ? updated_record(store, row) : NULL;
    if (record && load_relaxed(&record->stamp) & UPDATE_IS_BAD) {
        return true;
    }
    if (!store->final_bytes || !has_next(store, row, end)) {
        return false;
    }
    return has_final(flags) ? !checklist_passes(store->final_checks, final_of(store, row))
                            : store->borrowed_checks_differ &&
                                  !checklist_passes(store->borrowed_checks,
                                                    row_at(store, step_after(store, row).cell));
}
