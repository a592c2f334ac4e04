#include "priority.h"

#include <math.h>
#include <string.h>

/* No sum of leaves this large overflows a float, at any capacity that fits a machine. */
#define LARGEST_LEAF 1e26f
#define UPDATE_BLOCK 256

static float leaf_for(const struct store *store, float priority) {
    float leaf = powf(fabsf(priority) + (float)store->epsilon, (float)store->alpha);
    return leaf < LARGEST_LEAF ? leaf : LARGEST_LEAF;
}

/* The largest leaf so far, and at least 1, goes to rows that came without a priority. */
static float load_top_leaf(const struct store *store) {
    uint32_t bits = (uint32_t)load_relaxed(&store->control[TOP_LEAF]);
    float top;
    memcpy(&top, &bits, sizeof top);
    return top >= 1 && top <= LARGEST_LEAF ? top : 1;
}

static void store_top_leaf(struct store *store, float top) {
    uint32_t bits;
    memcpy(&bits, &top, sizeof bits);
    store_relaxed(&store->control[TOP_LEAF], bits);
}

/* A row that is overwritten meanwhile gets a wrong leaf. Drawing it is harmless, since its
 * position is out of range, and the next catch-up passes its cell again. */
static void give_leaves(struct store *store, size_t first, size_t end) {
    float top = load_top_leaf(store), *leaves = store->tree.levels[0];
    for (size_t cell = first; cell < end; cell++) {
        float given = store->first_priorities[cell];
        float leaf = given >= 0 ? leaf_for(store, given) : top;
        leaves[cell] = flags_at(store, cell) & ROW_INVALID ? 0 : leaf;
        top = MAX(top, leaves[cell]);
    }
    CRASH_POINT("priority.leaves_given");
    tree_refresh_range(&store->tree, first, end);
    store_top_leaf(store, top);
}

bool priority_catch_up(struct store *store) {
    for (size_t index = 0; index < store->lane_count; index++) {
        struct lane *lane = &store->lanes[index];
        struct span span;
        if (!lane_span(lane, store->capacity, &span)) {
            return false;
        }
        /* A stored-once row waits for its successor, so that a row with a leaf which cannot be
         * sampled never can be, and may lose the leaf. */
        uint64_t end = span.end - (store->final_bytes ? MIN(span.end, store->envs) : 0);
        uint64_t synced = load_relaxed(&lane->synced);
        if (synced > end) {
            return false;
        }
        for (uint64_t position = MAX(synced, span.oldest); position < end;) {
            size_t cell = cell_of(store, index, position);
            size_t count = MIN(end - position, (index + 1) * store->capacity - cell);
            give_leaves(store, cell, cell + count);
            position += count;
        }
        store_release(&lane->synced, end); /* [leaves], which a snapshot acquires */
    }
    return true;
}

bool priority_position(const struct store *store, size_t cell, uint64_t *position) {
    size_t lane = cell / store->capacity;
    uint64_t synced = lane < store->lane_count ? load_relaxed(&store->lanes[lane].synced) : 0;
    if (!synced) {
        return false;
    }
    size_t newest = cell_of(store, lane, synced - 1);
    uint64_t age = newest >= cell ? newest - cell : newest + store->capacity - cell;
    *position = synced - 1 - age;
    return age < synced;
}

void priority_drop(struct store *store, size_t cell) {
    store->tree.levels[0][cell] = 0;
    tree_refresh_each(&store->tree, &cell, 1);
}

void priority_rebuild(struct store *store) {
    pthread_mutex_lock(&store->tree_mutex);
    float *leaves = store->tree.levels[0];
    for (size_t cell = 0; cell < store->tree.sizes[0]; cell++) {
        if (!(leaves[cell] >= 0 && leaves[cell] <= LARGEST_LEAF)) {
            leaves[cell] = 0;
        }
    }
    tree_refresh_range(&store->tree, 0, store->tree.sizes[0]);
    pthread_mutex_unlock(&store->tree_mutex);
}

static size_t update_block(struct store *store, const int64_t *ids, const float *priorities,
                           size_t count) {
    size_t cells[UPDATE_BLOCK], applied = 0;
    float top = load_top_leaf(store);
    for (size_t i = 0; i < count; i++) {
        uint64_t id = (uint64_t)ids[i], position = id / store->lane_count;
        struct lane *lane = &store->lanes[id % store->lane_count];
        if (position >= lane_oldest_intact(lane, store->capacity) &&
            position < load_relaxed(&lane->synced)) {
            size_t cell = cells[applied++] = cell_of(store, id % store->lane_count, position);
            float leaf = store->tree.levels[0][cell] = leaf_for(store, priorities[i]);
            top = MAX(top, leaf);
        }
    }
    tree_refresh_each(&store->tree, cells, applied);
    store_top_leaf(store, top);
    return count - applied;
}

enum outcome priority_update(struct store *store, const int64_t *ids, const float *priorities,
                             size_t count, size_t *late) {
    pthread_mutex_lock(&store->tree_mutex);
    bool sound = priority_catch_up(store);
    *late = 0;
    for (size_t i = 0; sound && i < count; i += UPDATE_BLOCK) {
        *late += update_block(store, ids + i, priorities + i, MIN(UPDATE_BLOCK, count - i));
    }
    pthread_mutex_unlock(&store->tree_mutex);
    count_up(&store->control[LATE_UPDATES], *late);
    return sound ? DONE : CORRUPT;
}

/* (N * P) ** -beta over its largest value: N and the total cancel. */
void priority_weigh(float *leaves, size_t count, float beta) {
    float least = INFINITY;
    for (size_t i = 0; i < count; i++) {
        least = MIN(least, leaves[i]);
    }
    for (size_t i = 0; i < count; i++) {
        leaves[i] = powf(least / leaves[i], beta);
    }
}
