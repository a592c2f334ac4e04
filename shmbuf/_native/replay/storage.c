#include "storage.h"

static struct pool pool_of_blocks(const struct store *store, const struct geometry *geometry,
                                  enum pool_kind kind) {
    struct pool pool = {.kind = kind,
                        .count = geometry->blocks,
                        .stride = sizeof(struct block),
                        .unit_rows = geometry->block_rows,
                        .unit_reciprocal = UINT64_MAX / geometry->block_rows,
                        .least_count = geometry->least_blocks};
    size_t lane_blocks = store->private_blocks ? store->private_blocks : geometry->blocks;
    tables_set_size(&pool.tables, store->lane_count, geometry->blocks, lane_blocks,
                    geometry->page_bits);
    pool.tables.of_cache = kind == POOL_CACHE;
    return pool;
}

void store_set_geometry(struct store *store, const struct geometry *geometry,
                        const struct geometry *cache, bool pooled) {
    store->block_rows = geometry->block_rows;
    store->block_count = geometry->blocks;
    store->lane_rows = geometry->lane_rows;
    store->private_blocks = pooled ? 0 : geometry->blocks / store->lane_count;
    store->block_pool = pool_of_blocks(store, geometry, cache ? POOL_INDEX : POOL_PLAIN);
    store->block_pool.tail_rows = store->final_bytes ? store->envs : 0;
    store->row_pool = &store->block_pool;
    if ((store->cached = cache)) {
        store->cache_pool = pool_of_blocks(store, geometry = cache, POOL_CACHE);
        store->row_pool = &store->cache_pool;
    }
    store->log_block_bytes = geometry->log_block_bytes;
    store->log_bytes = geometry->log_block_bytes * geometry->log_blocks;
    store->log_pool = (struct pool){.kind = store->row_pool->kind,
                                    .count = geometry->log_blocks,
                                    .stride = sizeof(struct log_block),
                                    .unit_rows = store->envs,
                                    .serves_uncommitted = true,
                                    .least_count = geometry->least_log_blocks};
}

void store_open_pools(struct store *store, int probe_descriptor) {
    struct pool *pools[] = {&store->block_pool, &store->cache_pool, &store->log_pool};
    size_t open[] = {OPEN_BLOCKS, OPEN_CACHE_BLOCKS, OPEN_LOG_BLOCKS};
    for (size_t i = 0; i < sizeof pools / sizeof *pools; i++) {
        pools[i]->lanes = store->lanes;
        pools[i]->lane_count = store->lane_count;
        pools[i]->lane_rows = store->lane_rows;
        pools[i]->probe_descriptor = probe_descriptor;
        size_t least = MIN(pools[i]->least_count + pool_open_ahead(pools[i]), pools[i]->count);
        pools[i]->open = (struct open_units){&store->control[open[i]], least, pools[i]->count};
    }
    store->block_pool.cursor = &store->control[NEXT_BLOCK];
    store->cache_pool.cursor = &store->control[NEXT_CACHE_BLOCK];
    store->blocks = (struct block *)store->block_pool.units;
    store->log_pool.units = (char *)store->log_blocks;
}
