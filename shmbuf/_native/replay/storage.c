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

void store_open_pools(struct store *store, int probe_descriptor) {
    struct pool *blocks = &store->block_pool, *finals = &store->final_pool;
    blocks->lanes = finals->lanes = store->lanes;
    blocks->lane_count = finals->lane_count = store->lane_count;
    blocks->probe_descriptor = finals->probe_descriptor = probe_descriptor;
    blocks->cursor = &store->control[NEXT_BLOCK];
    blocks->units = (char *)store->blocks;
    finals->cursor = is_elastic(store) ? NULL : &store->control[NEXT_FINAL];
    finals->units = is_elastic(store) ? (char *)store->log_blocks : (char *)store->final_owners;
}
