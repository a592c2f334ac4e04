#include "cache.h"

#include "../futex.h"
#include "elastic.h"

void cache_publish_written(const struct storage *storage, size_t lane, uint64_t end) {
    word *written = &storage->lanes[lane].written;
    store_release(written, MAX(end, load_relaxed(written))); /* [written] */
    signal_notify(&storage->control[ROOM_SIGNAL]);
}

static uint64_t written_steps_below(const struct storage *storage, struct lane *lane,
                                    uint64_t position) {
    return MIN(position / storage->envs * storage->envs, lane_written(lane));
}

void cache_drop_below(const struct storage *storage, size_t index, uint64_t position) {
    struct lane *lane = &storage->lanes[index];
    lane_raise_floor(&lane->floor, written_steps_below(storage, lane, position));
}

void cache_evict_below(const struct storage *storage, size_t index, uint64_t position) {
    struct lane *lane = &storage->lanes[index];
    lane_raise_floor(&lane->cache_floor, written_steps_below(storage, lane, position));
}

/* Commits rows that were never in the cache. */
static void commit_written(struct lane *lane, uint64_t end, uint64_t invalid) {
    store_release(&lane->written, end); /* [written] */
    lane_raise_floor(&lane->cache_floor, end);
    lane_commit(lane, end, invalid);
}

void lane_skip_to(const struct storage *storage, size_t index, uint64_t position,
                  uint64_t invalid) {
    struct lane *lane = &storage->lanes[index];
    lane_raise_floor(&lane->floor, position);
    if (storage->cached) {
        commit_written(lane, position, invalid);
    } else {
        lane_commit(lane, position, invalid);
    }
    store_relaxed(&lane->scanned_end, position);
}

/* The cells in the gap have other rows' flags, so the block that the lane was filling is left. */
static void skip_gap(struct storage *storage, uint64_t ticket, const struct row_place *next) {
    const struct pool *pool = &storage->block_pool;
    if (block_resume(pool, ticket, next)) {
        pool_evict(pool, next->block);
        pool_unlock(pool, next->block);
    }
    lane_skip_to(storage, next->row.lane, next->row.position, 0);
}

enum outcome cache_enter(struct storage *storage, uint64_t ticket,
                         const struct rows_on_disk *rows) {
    struct lane *lane = &storage->lanes[rows->lane];
    const struct pool *pool = &storage->block_pool;
    struct row_place next = place_in(pool, rows->lane, rows->position);
    uint64_t end = load_relaxed(&lane->committed.position);
    if (rows->position < end || lane_evictable_end(lane) < end ||
        rows->position >= POSITION_LIMIT - rows->count || rows->position % storage->envs ||
        rows->count % storage->envs) {
        return CORRUPT;
    }
    if (rows->position > end) {
        skip_gap(storage, ticket, &next);
    }
    struct grower grower;
    grower_init(&grower, storage, rows->lane, ticket, NULL);
    grower.is_patient = true;
    for (size_t done = 0, count; done < rows->count; done += count) {
        enum outcome outcome = block_hold(storage, pool, &grower.taker, &next, false);
        if (outcome != DONE) {
            return outcome;
        }
        count = MIN(rows->count - done, rows_left_in_block(pool, &next));
        uint64_t invalid = 0, breaks = 0;
        for (size_t i = done, cell = next.row.cell; i < done + count; i++, cell++) {
            storage->flags[cell] = rows->flags[i];
            store_relaxed(&storage->locations[cell], rows->locations[i]);
            invalid += rows->flags[i] & ROW_INVALID;
            breaks += (rows->flags[i] & ROW_BREAKS) != 0;
            if (storage->first_priorities) {
                storage->first_priorities[cell] =
                    rows->first_priorities ? rows->first_priorities[i] : -1.0f;
            }
        }
        count_up(&lane->breaks, breaks);
        commit_written(lane, next.row.position + count, invalid);
        block_unlock(pool, &next);
        place_advance(pool, &next, count);
    }
    return DONE;
}
