#include "storage.h"

void store_set_geometry(struct store *store, size_t block_rows, size_t blocks, size_t finals,
                        bool pooled) {
    store->block_rows = block_rows;
    store->block_count = blocks;
    store->block_reciprocal = UINT64_MAX / block_rows;
    store->lane_rows = pooled ? POOLED : block_rows;
    store->final_capacity = pooled ? finals : finals / store->lane_count;
    for (store->table_entries = 1; store->table_entries < blocks;) {
        store->table_entries *= 2;
    }
}

void store_open_pools(struct store *store, int probe_descriptor) {
    struct pool shared = {.lanes = store->lanes,
                          .lane_count = store->lane_count,
                          .probe_descriptor = probe_descriptor};
    struct pool *blocks = &store->block_pool, *finals = &store->final_pool;
    *blocks = *finals = shared;
    blocks->cursor = &store->control[NEXT_BLOCK];
    blocks->units = (char *)store->blocks;
    blocks->count = store->block_count;
    blocks->stride = sizeof(struct block);
    blocks->unit_rows = store->block_rows;
    finals->cursor = &store->control[NEXT_FINAL];
    finals->units = (char *)store->final_owners;
    finals->count = store->final_capacity;
    finals->stride = sizeof(struct unit);
    finals->unit_rows = store->envs;
    finals->serves_uncommitted = true;
}
