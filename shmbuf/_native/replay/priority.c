#include "priority.h"

#include "change_marks.h"
#include "given_ids.h"
#include "row_scan.h"
#include "shared_leaves.h"

#include <math.h>
#include <string.h>
#include <time.h>

#define UPDATE_BLOCK MOST_LOGGED
/* A restored row's first priority, if it had the leaf of 1 that rows get before any priority. */
#define BEFORE_ANY_PRIORITY (-2.0f)
#define FOLLOW_COST 40
#define SWAP_COST 12
#define LEAVES_TOGETHER 16384
#define LEAF_COST 3
#define POWER_COST 8
#define LOCK_WAIT_NS 20000000

static float leaf_for(const struct storage *storage, float priority) {
    float leaf = powf(fabsf(priority) + (float)storage->epsilon, (float)storage->alpha);
    return leaf < LARGEST_LEAF ? leaf : LARGEST_LEAF;
}

static float top_leaf_in(uint64_t stored) {
    uint32_t bits = (uint32_t)stored;
    float top;
    memcpy(&top, &bits, sizeof top);
    return top > 0 && top <= LARGEST_LEAF ? top : 0;
}

/* The largest leaf that any priority has given so far, or 0 before the first. */
static float load_top_leaf(const struct storage *storage) {
    return top_leaf_in(load_relaxed(&storage->control[TOP_LEAF]));
}

static void raise_top_leaf(struct storage *storage, float top) {
    uint32_t bits;
    uint64_t seen = load_relaxed(&storage->control[TOP_LEAF]);
    memcpy(&bits, &top, sizeof bits);
    while (top_leaf_in(seen) < top &&
           !atomic_compare_exchange_weak_explicit(&storage->control[TOP_LEAF], &seen, bits,
                                                  memory_order_relaxed, memory_order_relaxed)) {
    }
}

/* The position below which the lane's rows have a leaf in this process's tree. */
static word *synced_of(const struct storage *storage, size_t lane) {
    return leaves_are_shared(storage) ? &storage->leaf_cursors[lane].synced
                                      : &storage->lanes[lane].synced;
}

/* Lanes are caught up one by one, but "the highest so far" is over all of them. Of a long backlog
 * this looks at the newest rows only. */
static float top_leaf_waiting(const struct storage *storage, size_t first_lane,
                              struct effort *effort) {
    float highest = -1;
    for (size_t lane = first_lane; lane < storage->lane_count; lane++) {
        uint64_t end = storage->leaf_cursors[lane].goal;
        uint64_t start =
            MAX(load_relaxed(synced_of(storage, lane)), end - MIN(end, LEAVES_TOGETHER));
        start = MAX(start, lane_oldest_held(&storage->lanes[lane], storage->lane_rows));
        for (struct row row = locate(storage, lane, start); row.position < end;
             row = row_plus(storage, row, 1)) {
            float given = storage->first_priorities[row.cell];
            highest =
                given > highest && !(flags_at(storage, row.cell) & ROW_INVALID) ? given : highest;
            effort->spent++;
        }
    }
    return highest >= 0 ? leaf_for(storage, highest) : 0;
}

struct catch_up {
    struct effort *effort;
    bool looked_ahead; /* at the later lanes' priorities */
};

/* Gives leaves to contiguous rows. With `provisional`, only to those that have a final. A row that
 * is overwritten meanwhile gets a wrong leaf. Drawing it is harmless, since its position is out of
 * range, and the next catch-up passes its cell again. */
static void give_leaves(struct storage *storage, struct catch_up *pass, struct row first,
                        size_t count, bool provisional) {
    struct lane *lane = &storage->lanes[first.lane];
    float top = load_top_leaf(storage), *leaves = storage->tree.levels[0];
    uint64_t known_end = storage->leaf_cursors[first.lane].end, cost = count * LEAF_COST;
    uint64_t verdicts_end =
        findings_withhold(storage->findings) ? load_acquire(&lane->scanned_end) : 0; /* [scanned] */
    verdicts_end = MIN(verdicts_end, load_relaxed(&lane->bad_end));
    bool shared = leaves_are_shared(storage);
    known_end = shared ? known_end : MAX(known_end, load_relaxed(&lane->leaves_end));
    for (size_t i = 0, cell = first.cell; i < count; i++, cell++) {
        uint8_t flags = flags_at(storage, cell);
        float given = storage->first_priorities[cell];
        if (first.position + i < known_end && leaves[cell] > 0) {
            continue; /* a provisional leaf, which may have been updated since */
        }
        if (flags & ROW_INVALID ||
            (first.position + i < verdicts_end && verdict_is_bad(storage, cell)) ||
            (provisional && !has_final_obs(flags))) {
            leaves[cell] = 0;
        } else if (shared &&
                   shared_leaf_load(storage, row_plus(storage, first, i), &leaves[cell])) {
            cost += LEAF_COST;
        } else if (given == BEFORE_ANY_PRIORITY) {
            leaves[cell] = 1;
        } else if (given >= 0) {
            leaves[cell] = leaf_for(storage, given);
            top = MAX(top, leaves[cell]);
            cost += POWER_COST;
        } else {
            if (!pass->looked_ahead) {
                float waiting = top_leaf_waiting(storage, first.lane + 1, pass->effort);
                top = MAX(top, waiting);
                pass->looked_ahead = true;
            }
            leaves[cell] = top > 0 ? top : 1;
            if (shared) { /* the highest so far depends on who looks when, so the first decides */
                leaves[cell] =
                    shared_leaf_offer(storage, row_plus(storage, first, i), leaves[cell]);
                cost += SWAP_COST;
            }
        }
    }
    CRASH_POINT("priority.leaves_given");
    changes_mark_range(storage, first.cell, shared ? 0 : count);
    tree_refresh_range(&storage->tree, first.cell, first.cell + count);
    raise_top_leaf(storage, top);
    effort_spend(pass->effort, cost);
}

/* Gives leaves to a lane's new rows. Stored once, a row without a final gets its leaf only when the
 * next row has come. Then a row that has a leaf and cannot be sampled never will be, and a draw may
 * safely drop its leaf. So `synced` stays one step behind, and that step's leaves are
 * provisional. */
static enum outcome catch_up_lane(struct storage *storage, struct catch_up *pass, size_t index) {
    struct lane *lane = &storage->lanes[index];
    struct leaf_cursor *cursor = &storage->leaf_cursors[index];
    uint64_t end = cursor->goal - (storage->final_bytes ? MIN(cursor->goal, storage->envs) : 0);
    uint64_t synced = load_relaxed(synced_of(storage, index));
    if (synced > end) {
        return CORRUPT;
    }
    while (synced < end) {
        if (effort_is_spent(pass->effort)) {
            return UNFINISHED;
        }
        uint64_t oldest = lane_oldest_held(lane, storage->lane_rows);
        struct row first = locate(storage, index, MIN(MAX(synced, oldest), end));
        size_t count =
            MIN(MIN(end - first.position, contiguous_rows(storage, first)), LEAVES_TOGETHER);
        give_leaves(storage, pass, first, count, false);
        synced = first.position + count;
        store_release(synced_of(storage, index), synced); /* [leaves], which a snapshot acquires */
    }
    uint64_t breaks = end < cursor->goal ? load_acquire(&lane->breaks) : 0; /* [breaks] */
    /* The cells of rows that are gone may be another lane's by now, with leaves of its own. */
    if (end < cursor->goal && (cursor->end != cursor->goal || cursor->breaks != breaks) &&
        row_is_intact(storage, index, end)) {
        give_leaves(storage, pass, locate(storage, index, end), storage->envs, true);
    }
    if (end < cursor->goal && cursor->end != cursor->goal && !leaves_are_shared(storage)) {
        store_release(&lane->leaves_end, cursor->goal); /* [leaves] */
    }
    cursor->end = cursor->goal;
    cursor->breaks = breaks;
    return DONE;
}

/* A new sampler recomputes the sums, since the last may have died between a leaf and them. */
static bool rebuild(struct storage *storage, struct effort *effort) {
    float *leaves = storage->tree.levels[0];
    while (storage->leaves_rebuilt < storage->tree.sizes[0] && !effort_is_spent(effort)) {
        size_t first = storage->leaves_rebuilt,
               end = MIN(first + LEAVES_TOGETHER, storage->tree.sizes[0]);
        if (storage->tree.has_holes) {
            size_t block = block_number(storage, first);
            size_t block_end = MIN((block + 1) * storage->block_rows, storage->tree.sizes[0]);
            if (block >= storage->block_count || !pool_has_memory(&storage->block_pool, block)) {
                storage->leaves_rebuilt = block_end;
                continue;
            }
            end = MIN(end, block_end);
        }
        for (size_t cell = first; cell < end; cell++) {
            if (!(leaves[cell] >= 0 && leaves[cell] <= LARGEST_LEAF)) {
                leaves[cell] = 0;
            }
        }
        tree_refresh_range(&storage->tree, first, end);
        storage->leaves_rebuilt = end;
        effort_spend(effort, 2 * (end - first));
    }
    return storage->leaves_rebuilt == storage->tree.sizes[0];
}

static bool group_has_memory(const struct storage *storage, size_t group) {
    size_t last = MIN(block_number(storage, (group + 1) * FAN_OUT - 1), storage->block_count - 1);
    for (size_t block = block_number(storage, group * FAN_OUT); block <= last; block++) {
        if (pool_has_memory(&storage->block_pool, block)) {
            return true;
        }
    }
    return false;
}

/* No descent may reach leaves whose pages were given back. A group that also has a neighbour's
 * leaves keeps its page, and is cleared when that neighbour goes. */
static void clear_retired_blocks(struct storage *storage) {
    uint64_t retirements = load_acquire(&storage->control[RETIREMENTS]); /* [retired] */
    if (storage->retirements_seen == retirements + 1) {
        return;
    }
    for (size_t index = 0; pool_is_open(&storage->block_pool, index); index++) {
        struct block *block = &storage->blocks[index];
        uint64_t count = load_relaxed(&block->retirements);
        word *cleared = leaves_are_shared(storage) ? &storage->cleared[index] : &block->cleared;
        if (count != load_relaxed(cleared) && !pool_has_memory(&storage->block_pool, index)) {
            size_t first = index * storage->block_rows / FAN_OUT;
            size_t last = ((index + 1) * storage->block_rows - 1) / FAN_OUT;
            tree_clear_groups(&storage->tree, first + group_has_memory(storage, first),
                              last + !group_has_memory(storage, last));
            store_relaxed(cleared, count);
        }
    }
    storage->retirements_seen = retirements + 1;
}

/* Gives leaves to the new rows of all lanes. It fixes where to stop when it begins, so that it ends
 * however fast the writers are. */
static enum outcome catch_up(struct storage *storage, struct effort *effort, bool to_draw) {
    if (storage->elastic && !storage->cached) {
        clear_retired_blocks(storage);
    }
    if (!rebuild(storage, effort)) {
        return UNFINISHED;
    }
    if (leaves_are_shared(storage) && to_draw && !storage->catching_up) {
        effort_spend(effort,
                     MIN(FOLLOW_COST * shared_leaves_follow(storage), (size_t)EFFORT_MOST / 4));
    }
    for (size_t index = 0; !storage->catching_up && index < storage->lane_count; index++) {
        struct span span;
        if (!lane_span(&storage->lanes[index], storage->lane_rows, &span) ||
            span.end % storage->envs) {
            return CORRUPT;
        }
        storage->leaf_cursors[index].goal = span.end;
    }
    storage->catch_ups_begun += !storage->catching_up;
    struct catch_up pass = {.effort = effort};
    enum outcome outcome = DONE;
    for (size_t index = 0; outcome == DONE && index < storage->lane_count; index++) {
        outcome = catch_up_lane(storage, &pass, index);
    }
    storage->catching_up = outcome == UNFINISHED;
    return outcome;
}

static bool wait_for_tree(struct storage *storage, struct effort *effort) {
    struct timespec until;
    effort_turns_long(effort);
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + LOCK_WAIT_NS) / 1000000000;
    until.tv_nsec = (until.tv_nsec + LOCK_WAIT_NS) % 1000000000;
    return pthread_mutex_timedlock(&storage->tree_mutex, &until) == 0;
}

/* An abandoned read can stop between a leaf and its sums, as a sampler's death can. */
static void abandon_tree(void *argument) {
    struct storage *storage = argument;
    storage->leaves_rebuilt = 0;
    pthread_mutex_unlock(&storage->tree_mutex);
}

/* Only a draw needs the other samplers' updates. */
static enum outcome lock_tree(struct storage *storage, struct effort *effort, bool to_draw) {
    if (pthread_mutex_trylock(&storage->tree_mutex) != 0 && !wait_for_tree(storage, effort)) {
        return UNFINISHED;
    }
    cleanup_push(&storage->tree_cleanup, abandon_tree, storage);
    /* Goals that an earlier call left may be long out of date, so a second round follows. No third
     * does, or writers that are faster than the sampler would keep it from ever drawing. */
    bool resumed = storage->catching_up;
    storage->catch_ups_begun =
        to_draw && !storage->catching_up_to_draw ? 0 : storage->catch_ups_begun;
    storage->catching_up_to_draw = to_draw;
    enum outcome outcome = catch_up(storage, effort, to_draw);
    if (outcome == DONE && resumed && storage->catch_ups_begun < 2) {
        outcome = catch_up(storage, effort, to_draw);
    }
    storage->catch_ups_begun = outcome == DONE ? 0 : storage->catch_ups_begun;
    if (outcome != DONE) {
        priority_unlock(storage);
    }
    return outcome;
}

enum outcome priority_lock(struct storage *storage, struct effort *effort) {
    return lock_tree(storage, effort, true);
}

void priority_unlock(struct storage *storage) {
    cleanup_pop(&storage->tree_cleanup);
    pthread_mutex_unlock(&storage->tree_mutex);
}

bool priority_row(const struct storage *storage, size_t cell, struct row *row) {
    return row_in_cell(storage, cell, row) && row->position < storage->leaf_cursors[row->lane].end;
}

bool priority_drop(struct storage *storage, size_t cell) {
    const float *sum = storage->tree.depth > 1 ? &storage->tree.levels[1][cell / FAN_OUT] : NULL;
    float before = sum ? *sum : 0;
    storage->tree.levels[0][cell] = 0;
    tree_refresh_each(&storage->tree, &cell, 1);
    return sum && *sum < before;
}

static size_t update_block(struct storage *storage, const int64_t *ids, const float *priorities,
                           size_t count) {
    struct row rows[UPDATE_BLOCK];
    size_t cells[UPDATE_BLOCK], applied = 0, foreign = 0;
    float leaves[UPDATE_BLOCK], top = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t id = own_id(storage, ids[i]);
        if (id < 0) {
            foreign++;
            continue;
        }
        struct row row = rows[applied] = row_of_id(storage, (uint64_t)id);
        if (row_is_held(storage, row.lane, row.position) &&
            row.position < storage->leaf_cursors[row.lane].end) {
            leaves[applied] = storage->tree.levels[0][row.cell] = leaf_for(storage, priorities[i]);
            changes_mark(storage, row.cell);
            top = MAX(top, leaves[applied]);
            cells[applied++] = row.cell;
        }
    }
    CRASH_POINT("priority.leaves_set");
    raise_top_leaf(storage, top);
    if (leaves_are_shared(storage)) {
        shared_leaves_set(storage, rows, leaves, applied);
    }
    tree_refresh_each(&storage->tree, cells, applied);
    return count - foreign - applied;
}

struct new_priorities {
    struct storage *storage;
    const int64_t *ids;
    const float *priorities;
    size_t count, late;
    struct effort *effort;
};

static enum outcome set_priorities(void *context) {
    struct new_priorities *given = context;
    struct storage *storage = given->storage;
    enum outcome outcome = lock_tree(storage, given->effort, false);
    if (outcome == DONE) {
        size_t late = 0;
        for (size_t i = 0; i < given->count; i += UPDATE_BLOCK) {
            late += update_block(storage, given->ids + i, given->priorities + i,
                                 MIN(UPDATE_BLOCK, given->count - i));
        }
        priority_unlock(storage);
        count_up(&storage->control[LATE_UPDATES], given->late = late);
    }
    return outcome;
}

enum outcome priority_update(struct storage *storage, const int64_t *ids, const float *priorities,
                             size_t count, size_t *late, struct effort *effort) {
    struct new_priorities given = {storage, ids, priorities, count, 0, effort};
    enum outcome outcome = readers_run(&storage->readers, set_priorities, &given);
    *late = given.late;
    return outcome;
}

static void read_shared_leaves(const struct storage *storage, struct row first, size_t count,
                               float *leaves) {
    for (size_t i = 0; i < count; i++) {
        float given = storage->first_priorities[first.cell + i];
        if (!shared_leaf_load(storage, row_plus(storage, first, i), &leaves[i])) {
            leaves[i] = given >= 0                     ? leaf_for(storage, given)
                        : given == BEFORE_ANY_PRIORITY ? 1
                                                       : -1;
        }
    }
}

void priority_read_leaves(const struct storage *storage, struct row first, size_t count,
                          float *leaves) {
    if (leaves_are_shared(storage)) {
        read_shared_leaves(storage, first, count, leaves);
        return;
    }
    struct lane *lane = &storage->lanes[first.lane];
    uint64_t synced = load_acquire(&lane->synced);         /* [leaves] */
    uint64_t leaves_end = load_acquire(&lane->leaves_end); /* [leaves] */
    for (size_t i = 0; i < count; i++) {
        uint64_t position = first.position + i;
        float leaf = storage->first_tree.levels[0][first.cell + i];
        /* A provisional leaf of 0 belongs to a row that is still waiting for its next row. */
        leaves[i] = position < synced || (position < leaves_end && leaf > 0) ? leaf : -1;
    }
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
