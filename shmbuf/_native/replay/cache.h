/* With a store, a buffer has two pools of blocks. The *index* has a cell for each row held, with
 * its flags, priorities, updates and location on disk. The *cache* and its log have the bytes of
 * the newest rows. Each lane has a floor for each, and both work as in lane.h: a reader copies, and
 * then checks. Past `floor` a row is gone. Past `cache_floor` the same row is read from disk.
 *
 * The flusher moves a lane's `written` once rows are on disk. No floor passes it, so a writer that
 * finds only unwritten rows to evict must wait. There is one exception. Stored once, a lane's
 * newest step is its *tail*, which may still get finals and so cannot be written. If its writer is
 * idle until the tail is among the buffer's oldest rows, the index evicts it as plain storage does.
 * cache.pml in tests/model checks all this. */
#pragma once

#include "blocks.h"
#include "unwritten.h"

/* For the flusher, which calls these two in this order, and from one thread. */
static inline void cache_set_location(const struct storage *storage, struct row row,
                                      uint64_t location) {
    store_relaxed(&storage->locations[row.cell], location);
}
void cache_publish_written(const struct storage *storage, size_t lane, uint64_t end);

/* Both stop at the lane's `written`. The first drops rows for good, when the disk is short. */
void cache_drop_below(const struct storage *storage, size_t lane, uint64_t position);
void cache_evict_below(const struct storage *storage, size_t lane, uint64_t position);

/* Consecutive steps of a lane that are on disk. The arrays have an item for each row. */
struct rows_on_disk {
    size_t lane, count;
    uint64_t position;
    const uint8_t *flags;
    const float *first_priorities; /* NULL if none was given */
    const uint64_t *locations;
};

/* Appends them to the index of a lane that has no writer and nothing unwritten. If they do not
 * follow from its rows, those are dropped. */
enum outcome cache_enter(struct storage *storage, uint64_t ticket, const struct rows_on_disk *rows);

/* Lets a lane go on from a later position, as if all before it had aged out. `invalid` counts the
 * invalid rows among those that it skips. It works with or without a store. */
void lane_skip_to(const struct storage *storage, size_t lane, uint64_t position, uint64_t invalid);
