#include "storage.h"

void store_set_geometry(struct store *store, const struct geometry *geometry, bool pooled) {
    store->block_rows = geometry->block_rows;
    store->block_count = geometry->blocks;
    store->block_reciprocal = UINT64_MAX / geometry->block_rows;
    store->lane_rows = geometry->lane_rows;
    store->private_blocks = pooled ? 0 : geometry->blocks / store->lane_count;
    size_t lane_blocks = pooled ? geometry->blocks : store->private_blocks;
    for (store->table_entries = 1; store->table_entries < lane_blocks;) {
        store->table_entries *= 2;
    }
    store->log_block_bytes = geometry->log_block_bytes;
    store->log_bytes = geometry->log_block_bytes * geometry->log_blocks;
    store->block_pool = (struct pool){.count = geometry->blocks,
                                      .stride = sizeof(struct block),
                                      .unit_rows = geometry->block_rows,
                                      .least_count = geometry->least_blocks};
    store->log_pool = (struct pool){.count = geometry->log_blocks,
                                    .stride = sizeof(struct log_block),
                                    .unit_rows = store->envs,
                                    .serves_uncommitted = true,
                                    .least_count = geometry->least_log_blocks};
}

/* A bad update can date from before quarantine began, as in an arena that was adopted. */
const struct update_record *updated_record(const struct store *store, struct row row) {
    struct update *update = update_at(store, row.cell);
    size_t journal = journal_in(load_acquire(&update->state)); /* [update] */
    struct update_record *record =
        journal ? &journal_at(store, MIN(journal, store->journal_count) - 1)->record
                : &update->record;
    uint64_t stamp = load_relaxed(&record->stamp);
    bool counts = (stamp & ~UPDATE_IS_BAD) == update_stamp(store, row) &&
                  !(stamp & UPDATE_IS_BAD && findings_withhold(store->findings));
    CRASH_POINT("sample.record_found");
    return counts ? record : NULL;
}

/* States only grow, so their sum stays the same only if each does. */
uint64_t update_versions(const struct store *store, struct row row, size_t steps) {
    uint64_t sum = load_acquire(&update_at(store, row.cell)->state); /* [update] */
    while (--steps) {
        row = step_after(store, row);
        sum += load_acquire(&update_at(store, row.cell)->state); /* [update] */
    }
    return sum;
}

void store_open_pools(struct store *store, int probe_descriptor) {
    struct pool *blocks = &store->block_pool, *log = &store->log_pool;
    blocks->lanes = log->lanes = store->lanes;
    blocks->lane_count = log->lane_count = store->lane_count;
    blocks->probe_descriptor = log->probe_descriptor = probe_descriptor;
    blocks->cursor = &store->control[NEXT_BLOCK];
    blocks->units = (char *)store->blocks;
    blocks->tables = store->tables;
    blocks->table_entries = store->table_entries;
    blocks->lane_rows = log->lane_rows = store->lane_rows;
    log->units = (char *)store->log_blocks;
}
