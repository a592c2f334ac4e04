#include "blocks.h"

#include "elastic.h"
#include "unwritten.h"

/* Retry limit. Only a moving floor causes a retry, so reaching it means that the lane is
 * corrupt. */
#define MOST_ATTEMPTS 100000

/* How far back to look for a block that a failed add or a dead writer took and never used. New rows
 * in an old block would be evicted too soon, but leaving all such blocks unused would cost the
 * buffer its promised capacity. An elastic pool promises none, and its log evicts by the blocks'
 * ages, so it looks only at the newest turn. */
static uint64_t most_turns_back(const struct storage *storage, const struct pool *pool) {
    return storage->elastic && pool == storage->row_pool ? 1 : pool->count / 2;
}

static bool is_young(const struct storage *storage, const struct pool *pool, size_t block) {
    return load_relaxed(pool->cursor) - pool_age(pool, block) <= most_turns_back(storage, pool);
}

/* Looks for a block whose taker died before a table led to it. It must be younger than the lane's
 * other blocks, since evicting a block evicts all of the lane's earlier rows. */
static bool vacate_abandoned(const struct storage *storage, const struct pool *pool,
                             uint64_t ticket, struct row row, size_t *block) {
    uint64_t end = load_relaxed(pool->cursor);
    uint64_t turn = end - MIN(end, most_turns_back(storage, pool));
    if (row.position > floor_in(lane_floor_word(pool_floor(pool, row.lane)))) {
        size_t newest = place_in(pool, row.lane, row.position - 1).block;
        turn = MAX(turn, load_relaxed(&block_in(pool, newest)->used_turn));
    }
    for (; turn < end; turn++) {
        *block = turn % pool->count;
        if (pool_finish_turn(pool, ticket, turn, &block_in(pool, *block)->used_turn)) {
            return true;
        }
    }
    return false;
}

/* From now on the block is not abandoned: if its writer dies, the lane's next one resumes it. */
static void mark_used(const struct pool *pool, size_t block) {
    store_relaxed(&block_in(pool, block)->used_turn, pool_age(pool, block) + 1);
}

/* Locks the block that the row is to lie in, and evicts the rows that it had. */
static enum outcome vacate_block(const struct storage *storage, const struct pool *pool,
                                 const struct taker *taker, struct row row, bool again,
                                 size_t *block) {
    if (!storage->private_blocks) {
        return again && vacate_abandoned(storage, pool, taker->ticket, row, block)
                   ? DONE
                   : pool_vacate_oldest(pool, taker, block);
    }
    *block = row.lane * storage->private_blocks +
             unit_number(pool, row.position) % storage->private_blocks;
    if (!pool_try_lock(pool, taker->ticket, *block)) {
        return CORRUPT;
    }
    CRASH_POINT("pool.locked");
    pool_evict(pool, *block);
    return DONE;
}

/* A private block is always resumed, since evicting it would cost the lane its rows. */
enum outcome block_take(struct storage *storage, const struct pool *pool, const struct taker *taker,
                        struct row_place *place, bool again) {
    struct row *next = &place->row;
    if ((next->offset || storage->private_blocks ||
         (again && is_young(storage, pool, place->block))) &&
        block_resume(pool, taker->ticket, place)) {
        if (again) {
            mark_used(pool, place->block);
        }
        return DONE;
    }
    if (next->offset) {
        /* Its block was the pool's oldest, so all the lane's rows are due to go. They must be gone
         * before the table leads elsewhere, and the taker may have been stopped short of that. */
        lane_raise_floor(pool_floor(pool, next->lane), next->position);
        CRASH_POINT("block.given_up");
    }
    if (pool->kind == POOL_INDEX && !elastic_ready_index((struct grower *)taker)) {
        return DISK_BEHIND;
    }
    size_t block;
    uint64_t committed, invalid, number = unit_number(pool, next->position);
    enum outcome outcome = lane_committed(&storage->lanes[next->lane], &committed, &invalid)
                               ? vacate_block(storage, pool, taker, *next, again, &block)
                               : CORRUPT;
    if (outcome != DONE) {
        return outcome;
    }
    if (!tables_make_room(&pool->tables, &pool->open, storage->lanes, next->lane, number,
                          pool->unit_rows, block)) {
        pool_unlock(pool, block);
        return CORRUPT;
    }
    if (storage->cached) {
        cache_charge_block(storage, pool);
    }
    /* Before the owner: the table may lead here already, and a successor would resume the block. */
    store_relaxed(&block_in(pool, block)->invalid_before, invalid);
    CRASH_POINT("block.counted");
    pool_name_owner(pool, block, (struct owner){next->lane, next->position});
    __atomic_store_n(table_entry(&pool->tables, next->lane, number), (uint32_t)block,
                     __ATOMIC_RELEASE); /* [table] */
    CRASH_POINT("block.entered");
    mark_used(pool, block);
    place->block = block;
    next->cell = block * pool->unit_rows + next->offset;
    return DONE;
}

static uint64_t count_invalid(const struct storage *storage, size_t lane, uint64_t position,
                              uint64_t end) {
    uint64_t invalid = 0;
    while (position < end) {
        struct row row = locate(storage, lane, position);
        size_t count = MIN(end - position, contiguous_rows(storage, row));
        for (size_t i = 0; i < count; i++) {
            invalid += flags_at(storage, row.cell + i) & ROW_INVALID;
        }
        position += count;
    }
    return invalid;
}

struct counting {
    const struct storage *storage;
    struct row oldest;
    uint64_t block_start, invalid_gone;
};

static enum outcome count_in_oldest_block(void *context) {
    struct counting *counting = context;
    const struct storage *storage = counting->storage;
    struct row oldest = counting->oldest;
    if (row_is_intact(storage, oldest.lane, oldest.position)) {
        counting->invalid_gone =
            load_relaxed(&storage->blocks[block_of(storage, oldest)].invalid_before) +
            count_invalid(storage, oldest.lane, counting->block_start, oldest.position);
    }
    return row_is_intact(storage, oldest.lane, oldest.position) ? DONE : OVERTAKEN;
}

/* Counts the invalid rows that have aged out. Any peer may raise a floor, so no count can be kept
 * beside it. The oldest row's block has the count up to its own start instead. */
static bool count_invalid_gone(const struct storage *storage, size_t lane,
                               struct lane_counts *counts) {
    struct span span = counts->span;
    if (span.oldest == span.end || load_relaxed(&storage->lanes[lane].invalid_end) <= span.oldest) {
        counts->invalid_gone = counts->invalid_ever;
        return true;
    }
    struct row oldest = locate(storage, lane, span.oldest);
    struct owner first;
    if (!pool_owner(&storage->block_pool, block_of(storage, oldest), &first) ||
        span.oldest - first.position > oldest.offset) {
        return false;
    }
    struct counting counting = {storage, oldest, first.position, 0};
    bool counted = readers_run(&storage->readers, count_in_oldest_block, &counting) == DONE;
    counts->invalid_gone = counting.invalid_gone;
    return counted;
}

bool count_lane(const struct storage *storage, size_t index, struct lane_counts *counts) {
    struct lane *lane = &storage->lanes[index];
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        if (!lane_committed(lane, &counts->span.end, &counts->invalid_ever)) {
            return false;
        }
        CRASH_POINT("count.end_read");
        uint64_t end = counts->span.end;
        counts->span.oldest =
            MIN(oldest_held(lane_oldest_intact(lane), end, storage->lane_rows), end);
        if (count_invalid_gone(storage, index, counts)) {
            return counts_make_sense(counts);
        }
    }
    return false;
}
