#include "final_obs.h"

#include "../futex.h"
#include "../kernels/copy.h"
#include "links.h"
#include "log.h"
#include "row_scan.h"

#include <string.h>

/* Points the comparison at a `struct pending`. Stored once, the next observations that the
 * following step is compared with lie there, in the arena. */
static void expect_pending(struct comparison *comparison, struct pending *pending) {
    char *values = pending->values;
    for (size_t i = 0; i < comparison->pair_count; i++) {
        comparison->pairs[i].expected = values;
        values += comparison->envs * comparison->pairs[i].size;
    }
}

void remember_last_step(const struct storage *storage, struct comparison *comparison,
                        const struct addition *addition, const struct piece *piece) {
    struct pending *pending = NULL;
    if (storage->final_bytes) {
        struct row start = piece->start;
        bool first_in_use =
            load_relaxed(&pending_at(storage, start.lane, 0)->end) == start.position;
        expect_pending(comparison, pending = pending_at(storage, start.lane, first_in_use));
        store_release(&pending->end, 0); /* [pending] */
        fence_release();                 /* [pending] */
        fence_for_large_values(storage);
        CRASH_POINT("append.pending_open");
    }
    for (size_t i = 0; i < comparison->pair_count; i++) {
        const struct pair *pair = &comparison->pairs[i];
        copy_strided(pair->expected, (ptrdiff_t)pair->size,
                     next_value(pair, addition, piece->first + piece->count - comparison->envs),
                     addition->sources[pair->later].stride, pair->size, comparison->envs);
    }
    if (pending) {
        store_release(&pending->end, piece->start.position + piece->count); /* [pending] */
    }
}

bool write_final_obs(struct storage *storage, struct appender *appender,
                     const struct addition *addition, size_t index, struct row row) {
    const struct pair *pairs = appender->comparison.pairs; /* all of them are stored once */
    const struct pair *end = pairs + appender->comparison.pair_count;
    for (const struct pair *pair = pairs; storage->largest_compressed && pair < end; pair++) {
        const struct column *column = &storage->columns[pair->later];
        if (column->compressed && !encode_value(&appender->encoder, storage, &appender->grower,
                                                column, row, next_value(pair, addition, index),
                                                references_of(appender, pair->later))) {
            return false;
        }
    }
    struct log_place place;
    if (!log_open(storage, &appender->grower, row, storage->final_bytes, &place)) {
        return false;
    }
    uint64_t offset = log_append(storage, &place, storage->final_bytes);
    store_relaxed(final_offset_of(storage, row), offset);
    CRASH_POINT("append.final_owned");
    fence_for_large_values(storage);
    for (const struct pair *pair = pairs; pair < end; pair++) {
        const struct column *column = &storage->columns[pair->later];
        char *to = storage->log + offset + column->offset;
        if (column->compressed) {
            memcpy(to, references_of(appender, pair->later), sizeof(uint64_t));
        } else {
            copy_one(to, next_value(pair, addition, index), column->size);
        }
    }
    log_close(storage, &place);
    return true;
}

void count_breaks(struct lane *lane, size_t breaks) {
    store_release(&lane->breaks, load_relaxed(&lane->breaks) + breaks); /* [breaks] */
}

bool write_late_final_obs(struct storage *storage, struct appender *appender, const uint8_t *envs) {
    struct row step = step_before(storage, appender->next.indexed.row);
    struct places places = places_of(storage, step.lane, step.position);
    if (!resume_blocks(storage, appender->grower.taker.ticket, &places)) {
        return true;
    }
    size_t env = 0, breaks = 0;
    for (; env < storage->envs; env++) {
        struct row row = row_plus(storage, step, env);
        uint8_t flags = flags_at(storage, row.cell);
        if ((envs && !envs[env]) || !awaits_successor(flags) || flags & ROW_BREAKS) {
            continue;
        }
        if (!write_final_obs(storage, appender, NULL, env, row)) {
            break;
        }
        CRASH_POINT("append.late_final_written");
        __atomic_fetch_or(&storage->flags[row.cell], ROW_BREAKS, __ATOMIC_RELEASE); /* [break] */
        breaks++;
    }
    count_breaks(&storage->lanes[step.lane], breaks);
    unlock_blocks(storage, &places);
    return env == storage->envs;
}

bool settle_last_step(struct storage *storage, struct appender *appender, const uint8_t *envs) {
    struct row next = appender->next.indexed.row;
    struct pending *pending = pending_of(storage, next.lane, next.position);
    if (!pending) {
        return true;
    }
    expect_pending(&appender->comparison, pending);
    if (!write_late_final_obs(storage, appender, envs)) {
        return false;
    }
    /* A dead writer may have left the spare one with an end that the lane has yet to reach. */
    bool first_in_use = pending == pending_at(storage, next.lane, 0);
    store_relaxed(&pending_at(storage, next.lane, first_in_use)->end, 0);
    store_release(&pending->end, 0); /* [pending] */
    /* The guard has passed these rows already, and would scan their new finals only when a later
     * step comes. None may come, so they are scanned here. */
    if (guard_is_on(storage->findings)) {
        scan_last_step(storage, step_before(storage, next));
    }
    signal_nudge(&storage->control[DATA_SIGNAL]);
    return true;
}
