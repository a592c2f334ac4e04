#include "storage.h"

void store_set_geometry(struct store *store, const struct geometry *geometry, bool pooled) {
    store->block_rows = geometry->block_rows;
    store->block_count = geometry->blocks;
    store->block_reciprocal = UINT64_MAX / geometry->block_rows;
    store->lane_rows = geometry->lane_rows;
    store->private_blocks = pooled ? 0 : geometry->blocks / store->lane_count;
    size_t lane_blocks = pooled ? geometry->blocks : store->private_blocks;
    store->tables_bytes = tables_set_size(&store->tables, store->lane_count, geometry->blocks,
                                          lane_blocks, geometry->page_bits);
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

void store_open_pools(struct store *store, int probe_descriptor) {
    struct pool *blocks = &store->block_pool, *log = &store->log_pool;
    blocks->lanes = log->lanes = store->lanes;
    blocks->lane_count = log->lane_count = store->lane_count;
    blocks->probe_descriptor = log->probe_descriptor = probe_descriptor;
    blocks->cursor = &store->control[NEXT_BLOCK];
    blocks->units = (char *)store->blocks;
    tables_open(&store->tables, store->tables_memory);
    blocks->tables = &store->tables;
    blocks->lane_rows = log->lane_rows = store->lane_rows;
    log->units = (char *)store->log_blocks;
}
