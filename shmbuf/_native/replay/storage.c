#include "storage.h"

void store_set_geometry(struct store *store, const struct geometry *geometry, bool pooled) {
    store->block_rows = geometry->block_rows;
    store->block_count = geometry->blocks;
    store->block_reciprocal = UINT64_MAX / geometry->block_rows;
    store->lane_rows = pooled ? POOLED : geometry->block_rows;
    store->final_capacity = pooled ? geometry->finals : geometry->finals / store->lane_count;
    for (store->table_entries = 1; store->table_entries < geometry->blocks;) {
        store->table_entries *= 2;
    }
    store->log_block_bytes = geometry->log_block_bytes;
    store->log_bytes = geometry->log_block_bytes * geometry->log_blocks;
    store->block_pool = (struct pool){.count = geometry->blocks,
                                      .stride = sizeof(struct block),
                                      .unit_rows = geometry->block_rows,
                                      .least_count = geometry->least_blocks};
    store->final_pool = (struct pool){.count = geometry->finals,
                                      .stride = sizeof(struct unit),
                                      .unit_rows = store->envs,
                                      .serves_uncommitted = true,
                                      .least_count = geometry->least_log_blocks};
    if (is_elastic(store)) {
        store->final_pool.count = geometry->log_blocks;
        store->final_pool.stride = sizeof(struct log_block);
    }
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
    struct pool *blocks = &store->block_pool, *finals = &store->final_pool;
    blocks->lanes = finals->lanes = store->lanes;
    blocks->lane_count = finals->lane_count = store->lane_count;
    blocks->probe_descriptor = finals->probe_descriptor = probe_descriptor;
    blocks->cursor = &store->control[NEXT_BLOCK];
    blocks->units = (char *)store->blocks;
    blocks->tables = store->tables;
    blocks->table_entries = store->table_entries;
    finals->cursor = is_elastic(store) ? NULL : &store->control[NEXT_FINAL];
    finals->units = is_elastic(store) ? (char *)store->log_blocks : (char *)store->final_owners;
}
