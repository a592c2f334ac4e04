#include "locate.h"

/* A bad update can date from before quarantine began, as in an arena that was adopted. */
const struct update_record *updated_record(const struct storage *storage, struct row row) {
    struct update *update = update_at(storage, row.cell);
    size_t journal = journal_in(load_acquire(&update->state)); /* [update] */
    struct update_record *record =
        journal ? &journal_at(storage, MIN(journal, storage->journal_count) - 1)->record
                : &update->record;
    uint64_t stamp = load_relaxed(&record->stamp);
    bool counts = (stamp & ~UPDATE_IS_BAD) == update_stamp(storage, row) &&
                  !(stamp & UPDATE_IS_BAD && findings_withhold(storage->findings));
    CRASH_POINT("sample.record_found");
    return counts ? record : NULL;
}

/* States only grow, so their sum stays the same only if each does. */
uint64_t update_versions(const struct storage *storage, struct row row, size_t steps) {
    uint64_t sum = load_acquire(&update_at(storage, row.cell)->state); /* [update] */
    while (--steps) {
        row = step_after(storage, row);
        sum += load_acquire(&update_at(storage, row.cell)->state); /* [update] */
    }
    return sum;
}
