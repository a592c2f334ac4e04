#include "vouch.h"

#define BLOCK_BYTES 65536

bool row_is_clean(struct store *store, size_t lane, uint64_t position, size_t cell) {
    const char *row = row_at(store, cell);
    const char *final =
        store->final_bytes && flags_at(store, cell) & ROW_ENDS ? final_of(store, lane, cell) : NULL;
    if (checklist_passes(store->row_checks, row) &&
        (!final || checklist_passes(store->final_checks, final))) {
        return true;
    }
    if (flags_at(store, cell) & ROW_REPORTED) {
        return false;
    }
    struct finding found[FINDINGS_PER_RECORD];
    size_t total = checklist_collect(store->row_checks, row, found, 0, FINDINGS_PER_RECORD);
    if (final) {
        total = checklist_collect(store->final_checks, final, found, total, FINDINGS_PER_RECORD);
    }
    if (position >= lane_oldest_intact(&store->lanes[lane], store->capacity)) {
        findings_halt_if_asked(store->findings);
        CRASH_POINT("vouch.found");
        if (!(__atomic_fetch_or(&store->flags[cell], ROW_REPORTED, __ATOMIC_RELAXED) &
              ROW_REPORTED)) {
            struct event about = {
                .buffer = store->buffer_index, .writer = lane, .position = position};
            count_up(&store->control[QUARANTINED], findings_withhold(store->findings));
            findings_append(store->findings, store->control, about, found, total);
        }
    }
    return false;
}

static void judge_block(struct store *store, size_t lane, uint64_t position, size_t cell,
                        size_t count) {
    bool all_clean =
        checklist_passes_all(store->row_checks, row_at(store, cell), store->row_bytes, count);
    for (size_t i = 0; i < count; i++) {
        uint8_t flags = flags_at(store, cell + i);
        bool settled =
            flags & ROW_INVALID || (all_clean && !(store->final_bytes && flags & ROW_ENDS));
        bool bad = !settled && !row_is_clean(store, lane, position + i, cell + i);
        if (bad) {
            store_release(&store->lanes[lane].bad_end, position + i + 1); /* [verdict] */
        }
        __atomic_store_n(&store->verdicts[cell + i], bad, __ATOMIC_RELEASE); /* [verdict] */
    }
}

enum outcome vouch_for_rows(struct store *store, size_t most_bytes, size_t *judged) {
    size_t block = MAX(BLOCK_BYTES / store->row_bytes, 1);
    *judged = 0;
    for (size_t index = 0; index < store->lane_count; index++) {
        struct lane *lane = &store->lanes[index];
        for (size_t bytes = 0; bytes < most_bytes;) {
            uint64_t vouched = load_relaxed(&lane->vouched);
            struct span span;
            if (!lane_span(lane, store->capacity, &span) || vouched > span.end) {
                return CORRUPT;
            }
            uint64_t position = MAX(vouched, span.oldest);
            size_t cell = cell_of(store, index, position);
            size_t count =
                MIN(MIN(span.end - position, block), (index + 1) * store->capacity - cell);
            if (!count) {
                break;
            }
            judge_block(store, index, position, cell, count);
            CRASH_POINT("vouch.judged");
            uint64_t intact = lane_oldest_intact(lane, store->capacity);
            uint64_t missed = MIN(MAX(intact, position), position + count) - vouched;
            store_release(&lane->vouched, position + count); /* [vouched] */
            CRASH_POINT("vouch.vouched");
            count_up(&store->control[MISSED], missed);
            count_up(&store->control[SCANNED], position + count - vouched - missed);
            *judged += count;
            bytes += count * store->row_bytes;
        }
    }
    return DONE;
}
