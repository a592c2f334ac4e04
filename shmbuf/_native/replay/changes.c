#include "changes.h"

#include "row_scan.h"
#include "shared_leaves.h"
#include "updates.h"

#include <string.h>

/* Consecutive rows of a lane. Each then has a byte of these bits, a leaf if the buffer has
 * priorities, and its mutable values if it is UPDATED. */
struct __attribute__((packed)) run_head {
    uint64_t first_id;
    uint32_t rows;
};

enum { IS_BAD = 1, IS_REPORTED = 2, IS_UPDATED = 4, UPDATE_FAILS = 8, KNOWN_BITS = 15 };

#define NO_LEAF (-1.0f)

static size_t leaf_bytes(const struct store *store) {
    return store->first_priorities ? sizeof(float) : 0;
}

static size_t values_bytes(const struct store *store) {
    return store->updates ? store->update_bytes - sizeof(struct update) : 0;
}

static size_t cell_count(const struct store *store) {
    return store->block_count * store->block_rows;
}

/* Moves on to the next group that has to be saved, and takes its mark. False if there is none. */
static bool take_next_mark(const struct store *store, struct changes_pass *pass) {
    uint8_t *mark = store->changed + (pass->stop + CELLS_PER_MARK - 1) / CELLS_PER_MARK;
    uint8_t *end = store->changed + (cell_count(store) + CELLS_PER_MARK - 1) / CELLS_PER_MARK;
    if (pass->everything) {
        while (mark < end && !__atomic_load_n(mark, __ATOMIC_RELAXED)) {
            mark++;
        }
    } else {
        mark = memchr(mark, MARK_CHANGED, (size_t)(end - mark));
    }
    if (!mark || mark == end) {
        return false;
    }
    __atomic_exchange_n(mark, MARK_SAVED, __ATOMIC_ACQUIRE); /* [changed] */
    pass->cell = (size_t)(mark - store->changed) * CELLS_PER_MARK;
    pass->stop = MIN(pass->cell + CELLS_PER_MARK, cell_count(store));
    return true;
}

/* Copies the row's update, if it has one, and adds to its `bits`. False if updates kept coming. */
static bool copy_update(const struct store *store, struct row row, char *to, uint8_t *bits) {
    for (unsigned failures = 1;; failures++) {
        uint64_t versions = update_versions(store, row, 1);
        const struct update_record *record = updated_record(store, row);
        uint8_t found = 0;
        if (record) {
            found = IS_UPDATED | (load_relaxed(&record->stamp) & UPDATE_IS_BAD ? UPDATE_FAILS : 0);
            memcpy(to, record_values(record), values_bytes(store));
        }
        if (!updates_came(store, row, 1, versions)) {
            *bits |= found;
            return true;
        }
        if (!updates_allow_retry(store, failures, values_bytes(store))) {
            return false;
        }
    }
}

static bool take_update_mark(const struct store *store, size_t cell) {
    uint8_t *mark = &store->changed_updates[cell];
    return __atomic_load_n(mark, __ATOMIC_RELAXED) &&
           __atomic_exchange_n(mark, 0, __ATOMIC_ACQUIRE); /* [changed] */
}

/* Returns the bytes written, or 0 if updates kept coming. A verdict from `bad_end` on is clean,
 * whatever an earlier row has left in its cell. */
static size_t write_row(const struct store *store, struct row row, bool everything, char *to) {
    uint64_t bad_end = load_acquire(&store->lanes[row.lane].bad_end); /* [verdict] */
    uint8_t bits = (row.position < bad_end && verdict_is_bad(store, row.cell) ? IS_BAD : 0) |
                   (flags_at(store, row.cell) & ROW_REPORTED ? IS_REPORTED : 0);
    size_t size = 1 + leaf_bytes(store);
    if (store->first_priorities) {
        float leaf = NO_LEAF;
        if (leaves_are_shared(store)) {
            shared_leaf_load(store, row, &leaf);
        } else {
            leaf = store->first_tree.levels[0][row.cell];
        }
        memcpy(to + 1, &leaf, sizeof leaf);
    }
    if (store->updates && (take_update_mark(store, row.cell) || everything) &&
        !copy_update(store, row, to + size, &bits)) {
        __atomic_store_n(&store->changed_updates[row.cell], 1, __ATOMIC_RELAXED);
        return 0;
    }
    *to = (char)bits;
    return size + (bits & IS_UPDATED ? values_bytes(store) : 0);
}

/* Finds the held rows among the first of the pass's cells that lie in one block. It moves the pass
 * on to the first of them, or past those cells if there is none. */
static size_t held_rows(const struct store *store, struct changes_pass *pass, struct row *row) {
    size_t block_end = (block_number(store, pass->cell) + 1) * store->block_rows;
    size_t count = MIN(pass->stop, block_end) - pass->cell;
    struct span span;
    if (!row_in_cell(store, pass->cell, row) ||
        !lane_span(&store->lanes[row->lane], store->lane_rows, &span) ||
        MAX(row->position, span.oldest) >= MIN(row->position + count, span.end)) {
        pass->cell += count;
        return 0;
    }
    uint64_t end = MIN(row->position + count, span.end);
    *row = row_plus(store, *row, span.oldest - MIN(span.oldest, row->position));
    pass->cell = row->cell;
    return end - row->position;
}

enum outcome changes_take(const struct store *store, struct changes_pass *pass, char *to,
                          size_t size, size_t *used) {
    size_t most = sizeof(struct run_head) + 1 + leaf_bytes(store) + values_bytes(store);
    struct run_head *run = NULL;
    *used = 0;
    while (pass->cell < pass->stop || take_next_mark(store, pass)) {
        struct row row;
        for (size_t count = held_rows(store, pass, &row); count; count--) {
            if (size - *used < most) {
                return *used ? UNFINISHED : NO_ROOM;
            }
            uint64_t id = (uint64_t)id_of(store, row);
            if (!run || run->first_id + run->rows * store->lane_count != id) {
                *(run = (struct run_head *)(to + *used)) = (struct run_head){id, 0};
                *used += sizeof *run;
            }
            size_t written = write_row(store, row, pass->everything, to + *used);
            if (!written) {
                return UNFINISHED;
            }
            *used += written;
            run->rows++;
            row.position++;
            pass->cell = ++row.cell;
        }
    }
    return DONE;
}

static void restore_leaf(struct store *store, struct row row, float leaf) {
    struct lane *lane = &store->lanes[row.lane];
    if (!(leaf >= 0 && leaf <= LARGEST_LEAF)) {
        return;
    }
    if (leaves_are_shared(store)) {
        shared_leaf_restore(store, row, leaf);
    } else if (row.position < MAX(load_relaxed(&lane->synced), load_relaxed(&lane->leaves_end))) {
        store->first_tree.levels[0][row.cell] = leaf;
    }
}

static void restore_row(struct store *store, struct row row, const char *from) {
    struct lane *lane = &store->lanes[row.lane];
    uint8_t bits = (uint8_t)*from;
    if (bits & IS_BAD) {
        store->verdicts[row.cell] = 1;
        store_relaxed(&lane->bad_end, MAX(load_relaxed(&lane->bad_end), row.position + 1));
    }
    if (bits & IS_REPORTED) {
        __atomic_fetch_or(&store->flags[row.cell], ROW_REPORTED, __ATOMIC_RELAXED);
    }
    if (store->first_priorities) {
        float leaf;
        memcpy(&leaf, from + 1, sizeof leaf);
        restore_leaf(store, row, leaf);
    }
    if (bits & IS_UPDATED) {
        struct update_record *record = &update_at(store, row.cell)->record;
        store_relaxed(&record->stamp,
                      update_stamp(store, row) | (bits & UPDATE_FAILS ? UPDATE_IS_BAD : 0));
        memcpy(record_values(record), from + 1 + leaf_bytes(store), values_bytes(store));
    }
    store->changed[row.cell / CELLS_PER_MARK] = MARK_SAVED;
}

bool changes_apply(struct store *store, const char *from, size_t size) {
    for (const char *end = from + size; from < end;) {
        struct run_head run;
        struct span span;
        if ((size_t)(end - from) < sizeof run) {
            return false;
        }
        memcpy(&run, from, sizeof run);
        from += sizeof run;
        if (run.first_id / store->lane_count >= POSITION_LIMIT) {
            return false;
        }
        struct row row = row_of_id(store, run.first_id);
        if (!lane_span(&store->lanes[row.lane], store->lane_rows, &span)) {
            return false;
        }
        for (uint32_t i = 0; i < run.rows; i++, row = row_plus(store, row, 1)) {
            uint8_t bits = from < end ? (uint8_t)*from : 0;
            size_t taken = 1 + leaf_bytes(store) + (bits & IS_UPDATED ? values_bytes(store) : 0);
            if ((size_t)(end - from) < taken || bits > KNOWN_BITS ||
                (bits & IS_UPDATED && !store->updates)) {
                return false;
            }
            if (row.position >= span.oldest && row.position < span.end) {
                restore_row(store, row, from);
            }
            from += taken;
        }
    }
    return true;
}
