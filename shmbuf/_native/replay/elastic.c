#include "elastic.h"

#include "../memory/cushion.h"
#include "shared_leaves.h"
#include "unwritten.h"
#include "updates.h"

#define MOST_ARRAYS (7 + MOST_SAMPLERS)
#define OPENED_TOGETHER 64 /* a page of headers */

/* Memory that has a part for each unit of a pool. */
struct array {
    char *base;
    size_t unit_bytes;
};

/* Lists the arrays that have a part for each of the pool's units. The headers and the tree's sums
 * are left out, since their memory is never freed. */
static size_t arrays_of(const struct storage *storage, const struct pool *pool,
                        struct array *arrays) {
    if (pool == &storage->log_pool) {
        arrays[0] = (struct array){storage->log, storage->log_block_bytes};
        return 1;
    }
    size_t rows = pool->unit_rows, count = 0;
    if (pool == storage->row_pool) {
        arrays[count++] = (struct array){storage->rows, rows * storage->row_bytes};
    }
    if (pool == storage->row_pool && storage->final_bytes) {
        arrays[count++] = (struct array){(char *)storage->final_offsets, rows * sizeof(word)};
    }
    if (pool->kind == POOL_CACHE) {
        return count;
    }
    arrays[count++] = (struct array){(char *)storage->flags, rows};
    arrays[count++] = (struct array){(char *)storage->verdicts, rows};
    if (storage->first_priorities) {
        arrays[count++] = (struct array){(char *)storage->first_priorities, rows * sizeof(float)};
    }
    for (size_t sampler = 0; sampler < storage->sampler_count; sampler++) {
        arrays[count++] = (struct array){(char *)tree_of_sampler(storage, sampler).levels[0],
                                         rows * sizeof(float)};
    }
    if (storage->shared_leaves) {
        arrays[count++] = (struct array){(char *)storage->shared_leaves, rows * sizeof(word)};
    }
    if (storage->updates) {
        arrays[count++] = (struct array){storage->updates, rows * storage->update_bytes};
    }
    if (storage->locations) {
        arrays[count++] = (struct array){(char *)storage->locations, rows * sizeof(word)};
    }
    return count;
}

static uint64_t unit_bytes(const struct storage *storage, const struct pool *pool) {
    struct array arrays[MOST_ARRAYS];
    uint64_t bytes = pool->stride + (pool->tables.page_bits ? sizeof(uint32_t) : 0);
    for (size_t count = arrays_of(storage, pool, arrays); count--;) {
        bytes += arrays[count].unit_bytes;
    }
    size_t trees = pool == &storage->block_pool ? storage->sampler_count : 0;
    return bytes + trees * storage->block_rows * sizeof(float) / (FAN_OUT - 1);
}

size_t elastic_units(const struct pool *pool) {
    size_t units = 0;
    for (size_t index = 0, open = open_count(&pool->open); index < open; index += 64) {
        units += (size_t)__builtin_popcountll(load_relaxed(&pool->reserved[index / 64]));
    }
    return units;
}

static uint64_t grown_bytes(const struct storage *storage, const struct pool *pool) {
    return (MAX(elastic_units(pool), pool->least_count) - pool->least_count) *
           unit_bytes(storage, pool);
}

uint64_t elastic_least_bytes(const struct storage *storage) {
    return storage->least_bytes +
           (storage->cached ? grown_bytes(storage, &storage->block_pool) : 0);
}

uint64_t elastic_bytes(const struct storage *storage) {
    return elastic_least_bytes(storage) + grown_bytes(storage, storage->row_pool) +
           grown_bytes(storage, &storage->log_pool);
}

uint64_t elastic_step_bytes(const struct storage *storage) {
    return unit_bytes(storage, storage->row_pool) + unit_bytes(storage, &storage->log_pool);
}

uint64_t elastic_rows_added(const struct storage *storage) {
    uint64_t rows = 0;
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        rows += load_relaxed(&storage->lanes[lane].committed.position);
    }
    return rows;
}

static void set_reserved(const struct pool *pool, size_t index, bool reserved) {
    uint64_t bit = UINT64_C(1) << index % 64;
    if (reserved) {
        atomic_fetch_or_explicit(&pool->reserved[index / 64], bit, memory_order_relaxed);
    } else {
        atomic_fetch_and_explicit(&pool->reserved[index / 64], ~bit, memory_order_relaxed);
    }
}

/* The size that the buffer may grow to in that pool. `most_bytes` does not bound an index. */
static uint64_t ceiling_for(const struct grower *grower, const struct pool *pool, bool insists) {
    const struct storage *storage = grower->storage;
    uint64_t ceiling = load_relaxed(&storage->control[insists ? HARD_CEILING : CEILING]);
    if (!ceiling && !insists && storage->cached && !cache_has_owner(storage)) {
        /* No monitor will raise CEILING again. */
        ceiling = load_relaxed(&storage->control[HARD_CEILING]);
    }
    ceiling = insists && !ceiling ? UINT64_MAX : ceiling;
    return pool->kind == POOL_INDEX
               ? ceiling
               : MIN(ceiling,
                     storage->most_bytes + elastic_least_bytes(storage) - storage->least_bytes);
}

/* What is left once every writer has reserved what it has announced. Each announces first and then
 * looks, so of two that grow at once one at least counts the other, and neither waits. */
static int64_t room_after_growing(const struct grower *grower, const struct pool *pool) {
    bool insists = grower->insists || pool->kind == POOL_INDEX;
    const struct storage *storage = grower->storage;
    atomic_thread_fence(memory_order_seq_cst); /* [announce] */
    uint64_t size = elastic_bytes(storage), pending = 0;
    uint64_t most = ceiling_for(grower, pool, insists);
    int64_t room = (int64_t)MIN(most, (uint64_t)INT64_MAX) - (int64_t)(size + ROUNDING_BYTES);
    if (room < 0 || !grower->limits) {
        return room;
    }
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        pending += load_acquire(&storage->lanes[lane].reserving); /* [announce] */
    }
    struct level levels[MOST_LIMITS];
    struct cushions cushions = {load_relaxed(&storage->control[CUSHION]),
                                load_relaxed(&storage->control[MOUNT_CUSHION])};
    cushions = insists ? least_cushions(cushions) : cushions;
    for (size_t count = limit_reader_read(grower->limits, size, levels); count--;) {
        room = MIN(room, room_to_grow(&levels[count], cushions, size) - (int64_t)pending);
    }
    return room;
}

static bool reserve_sums(const struct storage *storage, struct tree tree, size_t block) {
    size_t first = block * storage->block_rows, last = first + storage->block_rows - 1;
    for (size_t level = 1; level < tree.depth; level++) {
        first /= FAN_OUT;
        last /= FAN_OUT;
        if (!pages_reserve(&storage->backing, (char *)(tree.levels[level] + first),
                           (last + 1 - first) * sizeof(float))) {
            return false;
        }
    }
    return true;
}

/* Opens at least the first `wanted` units. Several writers may do so at once. */
static bool open_units(const struct storage *storage, const struct pool *pool, size_t wanted) {
    size_t first = open_count(&pool->open), end = MIN(wanted + OPENED_TOGETHER, pool->count);
    if (MIN(wanted, end) <= first) {
        return true;
    }
    const struct tables *tables = &pool->tables;
    size_t entry = tables_pages_for(tables, first) << tables->page_bits;
    size_t entries = (tables_pages_for(tables, end) << tables->page_bits) - entry;
    if (!pages_reserve(&storage->backing, (char *)pool_unit(pool, first),
                       (end - first) * pool->stride) ||
        (entries && !pages_reserve(&storage->backing, (char *)(tables->entries + entry),
                                   entries * sizeof(uint32_t)))) {
        return false;
    }
    uint64_t seen = load_relaxed(pool->open.count);
    while (seen < end &&
           !atomic_compare_exchange_weak_explicit(pool->open.count, &seen, end,
                                                  memory_order_relaxed, memory_order_relaxed)) {
    }
    return true;
}

static bool reserve(const struct storage *storage, const struct pool *pool, size_t index,
                    bool huge) {
    struct array arrays[MOST_ARRAYS];
    size_t count = arrays_of(storage, pool, arrays);
    /* A huge page reaches into later units, which a sweep can free only if they are open. */
    size_t reach = index + 1 + (huge ? HUGE_PAGE_BYTES / arrays[0].unit_bytes + 1 : 0);
    if (!open_units(storage, pool, reach + pool_open_ahead(pool))) {
        return false;
    }
    for (const struct array *array = arrays; array < arrays + count; array++) {
        char *start = array->base + index * array->unit_bytes;
        /* Only one array may be ahead of its blocks, or `most_bytes` could be passed. */
        if (huge && array->base == (storage->largest_compressed ? storage->log : storage->rows)) {
            pages_prefer_huge(&storage->backing, start, array->unit_bytes,
                              array->base + pool->count * array->unit_bytes);
        }
        if (!pages_reserve(&storage->backing, start, array->unit_bytes)) {
            return false;
        }
        CRASH_POINT("elastic.reserving");
    }
    for (size_t sampler = 0; pool == &storage->block_pool && sampler < storage->sampler_count;
         sampler++) {
        if (!reserve_sums(storage, tree_of_sampler(storage, sampler), index)) {
            return false;
        }
    }
    return true;
}

/* Giving memory back leaves its page tables in every process. So a pool fills the holes that it
 * has before it takes addresses that it never had. Each writer may be about to fill one. */
static bool fills_holes_first(const struct pool *pool, size_t block) {
    return !load_relaxed(&block_in(pool, block)->retirements) &&
           block > elastic_units(pool) + pool->lane_count;
}

static bool grow(const struct taker *taker, const struct pool *pool, size_t index) {
    const struct grower *grower = (const struct grower *)taker;
    struct storage *storage = grower->storage;
    word *reserving = &storage->lanes[grower->lane].reserving;
    if (pool != &storage->log_pool && fills_holes_first(pool, index)) {
        return false;
    }
    set_reserved(pool, index, true);
    store_relaxed(reserving, unit_bytes(storage, pool));
    CRASH_POINT("elastic.announced");
    int64_t room = room_after_growing(grower, pool);
    if (pool == &storage->log_pool && storage->largest_compressed && storage->elastic) {
        /* Reusing one block of rows would evict many blocks of the log, so the last room is kept
         * for rows. */
        room -= (int64_t)MIN(2 * unit_bytes(storage, storage->row_pool), storage->log_block_bytes);
    }
    bool grown = room >= 0 && reserve(storage, pool, index, room >= 2 * (int64_t)HUGE_PAGE_BYTES);
    if (grown) {
        store_release(&pool_unit(pool, index)->owner, OWNER_RESERVED); /* [owner] */
        CRASH_POINT("elastic.reserved");
    } else {
        set_reserved(pool, index, false);
    }
    store_release(reserving, 0); /* [announce] */
    return grown;
}

/* Every writer may be about to take a block, so it looks that far ahead. */
bool elastic_ready_index(struct grower *grower) {
    const struct pool *pool = &grower->storage->block_pool;
    size_t next = load_relaxed(pool->cursor) % pool->count;
    uint64_t bytes = pool->lane_count * unit_bytes(grower->storage, pool);
    return (pool_has_memory(pool, next) &&
            pool_has_memory(pool, MIN(next + pool->lane_count, pool->count) - 1)) ||
           room_after_growing(grower, pool) >= (int64_t)bytes || ask_for_room(grower, bytes);
}

void grower_init(struct grower *grower, struct storage *storage, size_t lane, uint64_t ticket,
                 struct limit_reader *limits) {
    *grower = (struct grower){{ticket, grow}, storage, lane, limits, .failure = DONE};
    store_relaxed(&storage->lanes[lane].reserving, 0); /* a dead writer's */
    log_free_uncommitted(storage, ticket, lane);
    pool_take_back(&storage->log_pool, lane);
}

/* Only the monitor takes memory away, so it can rely on this count. */
static size_t units_above_least(const struct pool *pool) {
    size_t units = 0;
    for (size_t index = pool_next_reserved(pool, 0); index < pool->count;
         index = pool_next_reserved(pool, index + 1)) {
        units += pool_has_memory(pool, index);
    }
    return units - MIN(units, pool->least_count);
}

static void retire_locked(const struct pool *pool, size_t index) {
    store_release(&pool_unit(pool, index)->owner, 0); /* [owner] */
    CRASH_POINT("elastic.marked");
    set_reserved(pool, index, false);
    pool_unlock(pool, index);
}

static uint64_t retire_rows(struct storage *storage, uint64_t ticket, uint64_t bytes) {
    const struct pool *pool = storage->row_pool;
    uint64_t retired = 0, each = unit_bytes(storage, pool);
    size_t block;
    for (size_t spare = units_above_least(pool);
         spare-- && retired < bytes &&
         pool_vacate_oldest(pool, &(struct taker){.ticket = ticket}, &block) == DONE;
         retired += each) {
        count_up(&block_in(pool, block)->retirements, 1);
        retire_locked(pool, block);
    }
    atomic_fetch_add_explicit(&storage->control[RETIREMENTS], retired > 0,
                              memory_order_release); /* [retired] */
    return retired;
}

static uint64_t retire_unused_log(struct storage *storage, uint64_t ticket, uint64_t bytes) {
    const struct pool *pool = &storage->log_pool;
    uint64_t retired = 0;
    size_t block = 0;
    for (size_t spare = units_above_least(pool);
         spare-- && retired < bytes && log_lock_unused(storage, ticket, &block);
         retired += storage->log_block_bytes) {
        retire_locked(pool, block);
    }
    return retired;
}

/* The emptied blocks are the oldest. Each lane can have two more that are part empty. */
uint64_t elastic_retire_empty_rows(struct storage *storage, uint64_t ticket) {
    uint64_t gone = 0, units = elastic_units(storage->row_pool);
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        gone += MIN(pool_oldest_needed(storage->row_pool, lane),
                    load_relaxed(&storage->lanes[lane].committed.position));
    }
    uint64_t needed = (elastic_rows_added(storage) - gone) / storage->row_pool->unit_rows +
                      2 * storage->lane_count;
    uint64_t empty = units - MIN(units, needed + 1);
    return retire_rows(storage, ticket, empty * unit_bytes(storage, storage->row_pool));
}

uint64_t elastic_retire(struct storage *storage, uint64_t ticket, uint64_t bytes) {
    uint64_t retired = retire_unused_log(storage, ticket, bytes), rows = 1;
    while (retired < bytes && rows) {
        /* Rows free their part of the log too, so they go only for their share of the bytes. */
        double in_rows = (double)grown_bytes(storage, storage->row_pool);
        double share = in_rows / (in_rows + (double)grown_bytes(storage, &storage->log_pool) + 1);
        uint64_t due = (uint64_t)((double)(bytes - retired) * share) + 1;
        /* A block of compressed rows can hold much of the log, so it goes only if all of it is due.
         */
        due -= storage->largest_compressed ? due % unit_bytes(storage, storage->row_pool) : 0;
        rows = retire_rows(storage, ticket, due);
        retired += rows;
        retired += retire_unused_log(storage, ticket, bytes - MIN(bytes, retired));
    }
    size_t block;
    for (size_t spare = storage->largest_compressed ? units_above_least(&storage->log_pool) : 0;
         spare-- && retired < bytes && log_lock_oldest(storage, ticket, &block);
         retired += storage->log_block_bytes) {
        retire_locked(&storage->log_pool, block);
    }
    return retired + retire_rows(storage, ticket, bytes - MIN(bytes, retired));
}

struct sweeper {
    const struct storage *storage;
    uint64_t ticket, kept_bytes;
    size_t cells[MOST_JOURNALS], cell_count; /* that updaters are using */
};

/* Punches a hole around the cells that updaters are using, from the sweeper's number `next` on.
 * Punching such a cell would wipe the state word that keeps others off it while a stopped updater
 * is still copying. */
static bool punch(struct sweeper *sweeper, char *start, char *end, size_t next) {
    for (size_t size = sweeper->storage->update_bytes; next < sweeper->cell_count; next++) {
        char *used = (char *)update_at(sweeper->storage, sweeper->cells[next]);
        if (start <= used && used < end) {
            sweeper->kept_bytes += size;
            return punch(sweeper, start, used, next + 1) &
                   punch(sweeper, used + size, end, next + 1);
        }
    }
    return pages_give_back(start, (size_t)(end - start));
}

/* Neighbours share pages, so whole runs are punched at once. */
static bool sweep(struct sweeper *sweeper, const struct pool *pool) {
    struct array arrays[MOST_ARRAYS];
    size_t array_count = arrays_of(sweeper->storage, pool, arrays);
    uint64_t ticket = sweeper->ticket;
    bool freed = true;
    for (size_t first = 0, end, open = open_count(&pool->open); first < open; first = end + 1) {
        for (end = first; end < open && pool_lock_bare(pool, ticket, end); end++) {
        }
        if (end < open && !pool_has_memory(pool, end)) { /* a writer has its lock */
            sweeper->kept_bytes += unit_bytes(sweeper->storage, pool);
        }
        for (const struct array *array = arrays; end > first && array < arrays + array_count;
             array++) {
            CRASH_POINT("elastic.punching");
            freed &= punch(sweeper, array->base + first * array->unit_bytes,
                           array->base + end * array->unit_bytes, 0);
        }
        for (size_t index = first; index < end; index++) {
            if (pool_is_reserved(pool, index)) {
                set_reserved(pool, index, false); /* left by a peer that died holding it */
            }
            pool_unlock(pool, index);
        }
    }
    return freed;
}

bool elastic_sweep(struct storage *storage, uint64_t ticket, uint64_t *kept_bytes) {
    struct sweeper sweeper = {.storage = storage, .ticket = ticket};
    updates_recover(storage);
    sweeper.cell_count = updates_cells_in_use(storage, sweeper.cells);
    bool freed = sweep(&sweeper, storage->row_pool) & sweep(&sweeper, &storage->log_pool);
    *kept_bytes += sweeper.kept_bytes;
    return freed;
}
