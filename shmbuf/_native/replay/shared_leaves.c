#include "shared_leaves.h"

#include "../kernels/random.h"
#include "change_marks.h"

#include <stdlib.h>
#include <string.h>

static uint64_t stamp_of(const struct storage *storage, struct row row) {
    return scramble((uint64_t)id_of(storage, row) + 1) >> 32 | 1;
}

static uint64_t stamped(const struct storage *storage, struct row row, float leaf) {
    uint32_t bits;
    memcpy(&bits, &leaf, sizeof bits);
    return stamp_of(storage, row) << 32 | bits;
}

static bool leaf_in(const struct storage *storage, struct row row, uint64_t shared, float *leaf) {
    uint32_t bits = (uint32_t)shared;
    float found;
    memcpy(&found, &bits, sizeof found);
    if (shared >> 32 != stamp_of(storage, row) || !(found >= 0 && found <= LARGEST_LEAF)) {
        return false;
    }
    *leaf = found;
    return true;
}

static word *log_entry(const struct storage *storage, size_t sampler, uint64_t number) {
    return &storage->priority_logs[sampler * storage->log_entries +
                                   (number & (storage->log_entries - 1))];
}

/* The next catch-up then gives every row its leaf, as it is by then. */
static void start_anew(struct storage *storage) {
    for (size_t sampler = 0; sampler < storage->sampler_count; sampler++) {
        storage->followed[sampler] =
            load_acquire(&storage->samplers[sampler].settled); /* [settled] */
    }
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        storage->leaf_cursors[lane].end = 0;
        store_relaxed(&storage->leaf_cursors[lane].synced, 0);
    }
}

bool shared_leaves_join(struct storage *storage, size_t sampler) {
    if (!storage->followed &&
        !(storage->followed =
              calloc(storage->sampler_count + storage->block_count, sizeof(uint64_t)))) {
        return false;
    }
    storage->cleared = (word *)(storage->followed + storage->sampler_count);
    storage->own_sampler = sampler;
    storage->tree = tree_of_sampler(storage, sampler);
    /* The last process in this sampler's place is gone, so its unfinished entries count as
     * settled. */
    struct sampler *own = &storage->samplers[sampler];
    store_release(&own->settled, load_relaxed(&own->listed)); /* [settled] */
    start_anew(storage);
    return true;
}

bool shared_leaf_load(const struct storage *storage, struct row row, float *leaf) {
    return leaf_in(storage, row, load_relaxed(&storage->shared_leaves[row.cell]), leaf);
}

/* Stores the row's leaf, unless the row has been overwritten. If `seen` has the leaf of a later row
 * in that cell, the check of the floor fails. If such a leaf came after `seen`, the swap fails.
 * Returns false if it must be tried again. */
static bool swap_unless_gone(struct storage *storage, struct row row, uint64_t *seen, float leaf) {
    if (!row_is_intact(storage, row.lane, row.position)) {
        return true;
    }
    CRASH_POINT("leaves.looked");
    bool swapped = atomic_compare_exchange_strong_explicit(&storage->shared_leaves[row.cell], seen,
                                                           stamped(storage, row, leaf),
                                                           memory_order_release, /* [claim] */
                                                           memory_order_relaxed);
    changes_mark(storage, row.cell);
    return swapped;
}

void shared_leaf_restore(struct storage *storage, struct row row, float leaf) {
    store_relaxed(&storage->shared_leaves[row.cell], stamped(storage, row, leaf));
}

float shared_leaf_offer(struct storage *storage, struct row row, float leaf) {
    uint64_t seen = load_relaxed(&storage->shared_leaves[row.cell]);
    while (!leaf_in(storage, row, seen, &leaf) && !swap_unless_gone(storage, row, &seen, leaf)) {
    }
    return leaf;
}

void shared_leaves_set(struct storage *storage, const struct row *rows, const float *leaves,
                       size_t count) {
    struct sampler *own = &storage->samplers[storage->own_sampler];
    uint64_t listed = load_relaxed(&own->listed);
    fence_release(); /* [lapped] */
    for (size_t i = 0; i < count; i++) {
        store_relaxed(log_entry(storage, storage->own_sampler, listed + i),
                      (uint64_t)id_of(storage, rows[i]));
        __builtin_prefetch(&storage->shared_leaves[rows[i].cell], 1);
    }
    store_release(&own->listed, listed + count); /* [listed] */
    CRASH_POINT("leaves.listed");
    for (size_t i = 0; i < count; i++) {
        uint64_t seen = load_relaxed(&storage->shared_leaves[rows[i].cell]);
        while (!swap_unless_gone(storage, rows[i], &seen, leaves[i])) {
        }
        CRASH_POINT("leaves.swapped");
    }
    store_release(&own->settled, listed + count); /* [settled] */
}

/* An entry only says where to look, so one that is being overwritten does no harm. */
static void follow_entries(struct storage *storage, size_t sampler, uint64_t first, size_t count) {
    struct row rows[MOST_LOGGED];
    size_t cells[MOST_LOGGED], held = 0, changed = 0;
    float *leaves = storage->tree.levels[0];
    for (size_t i = 0; i < count; i++) {
        struct row row = rows[held] =
            row_of_id(storage, load_relaxed(log_entry(storage, sampler, first + i)));
        __builtin_prefetch(&storage->shared_leaves[row.cell]);
        __builtin_prefetch(&leaves[row.cell], 1);
        held += row.position < storage->leaf_cursors[row.lane].end &&
                row_is_intact(storage, row.lane, row.position);
    }
    for (size_t i = 0; i < held; i++) {
        if (shared_leaf_load(storage, rows[i], &leaves[rows[i].cell])) {
            cells[changed++] = rows[i].cell;
        }
    }
    tree_refresh_each(&storage->tree, cells, changed);
}

size_t shared_leaves_follow(struct storage *storage) {
    size_t followed = 0, most = storage->log_entries - MOST_LOGGED;
    for (size_t index = 0; index < storage->sampler_count; index++) {
        struct sampler *sampler = &storage->samplers[index];
        uint64_t first = storage->followed[index];
        uint64_t settled = load_acquire(&sampler->settled); /* [settled] */
        uint64_t listed = load_acquire(&sampler->listed);   /* [listed] */
        if (index == storage->own_sampler || listed == first) {
            continue;
        }
        CRASH_POINT("leaves.following");
        for (uint64_t at = first; listed - first <= most && at < listed; at += MOST_LOGGED) {
            follow_entries(storage, index, at, MIN(MOST_LOGGED, listed - at));
        }
        fence_acquire(); /* [lapped] */
        if (load_relaxed(&sampler->listed) - first > most) {
            start_anew(storage);
            break;
        }
        storage->followed[index] = settled;
        followed += listed - first;
    }
    return followed;
}
