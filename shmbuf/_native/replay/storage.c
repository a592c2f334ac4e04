#include "storage.h"

static struct pool pool_of_blocks(const struct storage *storage, const struct geometry *geometry,
                                  enum pool_kind kind) {
    struct pool pool = {.kind = kind,
                        .count = geometry->blocks,
                        .stride = sizeof(struct block),
                        .unit_rows = geometry->block_rows,
                        .unit_reciprocal = UINT64_MAX / geometry->block_rows,
                        .least_count = geometry->least_blocks};
    size_t lane_blocks = storage->private_blocks ? storage->private_blocks : geometry->blocks;
    tables_set_size(&pool.tables, storage->lane_count, geometry->blocks, lane_blocks,
                    geometry->page_bits);
    pool.tables.of_cache = kind == POOL_CACHE;
    return pool;
}

void storage_set_geometry(struct storage *storage, const struct geometry *geometry,
                          const struct geometry *cache, bool pooled) {
    storage->block_rows = geometry->block_rows;
    storage->block_count = geometry->blocks;
    storage->lane_rows = geometry->lane_rows;
    storage->private_blocks = pooled ? 0 : geometry->blocks / storage->lane_count;
    storage->block_pool = pool_of_blocks(storage, geometry, cache ? POOL_INDEX : POOL_PLAIN);
    storage->block_pool.tail_rows = storage->final_bytes ? storage->envs : 0;
    storage->row_pool = &storage->block_pool;
    if ((storage->cached = cache)) {
        storage->cache_pool = pool_of_blocks(storage, geometry = cache, POOL_CACHE);
        storage->row_pool = &storage->cache_pool;
    }
    storage->log_block_bytes = geometry->log_block_bytes;
    storage->log_bytes = geometry->log_block_bytes * geometry->log_blocks;
    storage->log_pool = (struct pool){.kind = storage->row_pool->kind,
                                      .count = geometry->log_blocks,
                                      .stride = sizeof(struct log_block),
                                      .unit_rows = storage->envs,
                                      .serves_uncommitted = true,
                                      .least_count = geometry->least_log_blocks};
}

void storage_open_pools(struct storage *storage, int probe_descriptor) {
    struct pool *pools[] = {&storage->block_pool, &storage->cache_pool, &storage->log_pool};
    size_t open[] = {OPEN_BLOCKS, OPEN_CACHE_BLOCKS, OPEN_LOG_BLOCKS};
    for (size_t i = 0; i < sizeof pools / sizeof *pools; i++) {
        pools[i]->lanes = storage->lanes;
        pools[i]->lane_count = storage->lane_count;
        pools[i]->lane_rows = storage->lane_rows;
        pools[i]->probe_descriptor = probe_descriptor;
        size_t least = MIN(pools[i]->least_count + pool_open_ahead(pools[i]), pools[i]->count);
        pools[i]->open = (struct open_units){&storage->control[open[i]], least, pools[i]->count};
    }
    storage->block_pool.cursor = &storage->control[NEXT_BLOCK];
    storage->cache_pool.cursor = &storage->control[NEXT_CACHE_BLOCK];
    storage->blocks = (struct block *)storage->block_pool.units;
    storage->log_pool.units = (char *)storage->log_blocks;
}
