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

static size_t leaf_bytes(const struct storage *storage) {
    return storage->first_priorities ? sizeof(float) : 0;
}

static size_t values_bytes(const struct storage *storage) {
    return storage->updates ? storage->update_bytes - sizeof(struct update) : 0;
}

static size_t cell_count(const struct storage *storage) {
    return storage->block_count * storage->block_rows;
}

/* Moves on to the next group that has to be saved, and takes its mark. False if there is none. */
static bool take_next_mark(const struct storage *storage, struct changes_pass *pass) {
    uint8_t *mark = storage->changed + (pass->stop + CELLS_PER_MARK - 1) / CELLS_PER_MARK;
    uint8_t *end = storage->changed + (cell_count(storage) + CELLS_PER_MARK - 1) / CELLS_PER_MARK;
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
    pass->cell = (size_t)(mark - storage->changed) * CELLS_PER_MARK;
    pass->stop = MIN(pass->cell + CELLS_PER_MARK, cell_count(storage));
    return true;
}

/* Copies the row's update, if it has one, and adds to its `bits`. False if updates kept coming. */
static bool copy_update(const struct storage *storage, struct row row, char *to, uint8_t *bits) {
    for (unsigned failures = 1;; failures++) {
        uint64_t versions = update_versions(storage, row, 1);
        const struct update_record *record = updated_record(storage, row);
        uint8_t found = 0;
        if (record) {
            found = IS_UPDATED | (load_relaxed(&record->stamp) & UPDATE_IS_BAD ? UPDATE_FAILS : 0);
            memcpy(to, record_values(record), values_bytes(storage));
        }
        if (!updates_came(storage, row, 1, versions)) {
            *bits |= found;
            return true;
        }
        if (!updates_allow_retry(storage, failures, values_bytes(storage))) {
            return false;
        }
    }
}

static bool take_update_mark(const struct storage *storage, size_t cell) {
    uint8_t *mark = &storage->changed_updates[cell];
    return __atomic_load_n(mark, __ATOMIC_RELAXED) &&
           __atomic_exchange_n(mark, 0, __ATOMIC_ACQUIRE); /* [changed] */
}

/* Returns the bytes written, or 0 if updates kept coming. A verdict from `bad_end` on is clean,
 * whatever an earlier row has left in its cell. */
static size_t write_row(const struct storage *storage, struct row row, bool everything, char *to) {
    uint64_t bad_end = load_acquire(&storage->lanes[row.lane].bad_end); /* [verdict] */
    uint8_t bits = (row.position < bad_end && verdict_is_bad(storage, row.cell) ? IS_BAD : 0) |
                   (flags_at(storage, row.cell) & ROW_REPORTED ? IS_REPORTED : 0);
    size_t size = 1 + leaf_bytes(storage);
    if (storage->first_priorities) {
        float leaf = NO_LEAF;
        if (leaves_are_shared(storage)) {
            shared_leaf_load(storage, row, &leaf);
        } else {
            leaf = storage->first_tree.levels[0][row.cell];
        }
        memcpy(to + 1, &leaf, sizeof leaf);
    }
    if (storage->updates && (take_update_mark(storage, row.cell) || everything) &&
        !copy_update(storage, row, to + size, &bits)) {
        __atomic_store_n(&storage->changed_updates[row.cell], 1, __ATOMIC_RELAXED);
        return 0;
    }
    *to = (char)bits;
    return size + (bits & IS_UPDATED ? values_bytes(storage) : 0);
}

/* Finds the held rows among the first of the pass's cells that lie in one block. It moves the pass
 * on to the first of them, or past those cells if there is none. */
static size_t held_rows(const struct storage *storage, struct changes_pass *pass, struct row *row) {
    size_t block_end = (block_number(storage, pass->cell) + 1) * storage->block_rows;
    size_t count = MIN(pass->stop, block_end) - pass->cell;
    struct span span;
    if (!row_in_cell(storage, pass->cell, row) ||
        !lane_span(&storage->lanes[row->lane], storage->lane_rows, &span) ||
        MAX(row->position, span.oldest) >= MIN(row->position + count, span.end)) {
        pass->cell += count;
        return 0;
    }
    uint64_t end = MIN(row->position + count, span.end);
    *row = row_plus(storage, *row, span.oldest - MIN(span.oldest, row->position));
    pass->cell = row->cell;
    return end - row->position;
}

enum outcome changes_take(const struct storage *storage, struct changes_pass *pass, char *to,
                          size_t size, size_t *used) {
    size_t most = sizeof(struct run_head) + 1 + leaf_bytes(storage) + values_bytes(storage);
    struct run_head *run = NULL;
    *used = 0;
    while (pass->cell < pass->stop || take_next_mark(storage, pass)) {
        struct row row;
        for (size_t count = held_rows(storage, pass, &row); count; count--) {
            if (size - *used < most) {
                return *used ? UNFINISHED : NO_ROOM;
            }
            uint64_t id = (uint64_t)id_of(storage, row);
            if (!run || run->first_id + run->rows * storage->lane_count != id) {
                *(run = (struct run_head *)(to + *used)) = (struct run_head){id, 0};
                *used += sizeof *run;
            }
            size_t written = write_row(storage, row, pass->everything, to + *used);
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

static void restore_leaf(struct storage *storage, struct row row, float leaf) {
    struct lane *lane = &storage->lanes[row.lane];
    if (!(leaf >= 0 && leaf <= LARGEST_LEAF)) {
        return;
    }
    if (leaves_are_shared(storage)) {
        shared_leaf_restore(storage, row, leaf);
    } else if (row.position < MAX(load_relaxed(&lane->synced), load_relaxed(&lane->leaves_end))) {
        storage->first_tree.levels[0][row.cell] = leaf;
    }
}

/* A later change may take back an earlier one's verdict or report. */
static void restore_row(struct storage *storage, struct row row, const char *from) {
    struct lane *lane = &storage->lanes[row.lane];
    uint8_t bits = (uint8_t)*from;
    storage->verdicts[row.cell] = bits & IS_BAD;
    if (bits & IS_BAD) {
        store_relaxed(&lane->bad_end, MAX(load_relaxed(&lane->bad_end), row.position + 1));
    }
    storage->flags[row.cell] &= (uint8_t)~ROW_REPORTED;
    storage->flags[row.cell] |= bits & IS_REPORTED ? ROW_REPORTED : 0;
    if (storage->first_priorities) {
        float leaf;
        memcpy(&leaf, from + 1, sizeof leaf);
        restore_leaf(storage, row, leaf);
    }
    if (bits & IS_UPDATED) {
        struct update_record *record = &update_at(storage, row.cell)->record;
        store_relaxed(&record->stamp,
                      update_stamp(storage, row) | (bits & UPDATE_FAILS ? UPDATE_IS_BAD : 0));
        memcpy(record_values(record), from + 1 + leaf_bytes(storage), values_bytes(storage));
    }
    storage->changed[row.cell / CELLS_PER_MARK] = MARK_SAVED;
}

bool changes_apply(struct storage *storage, const char *from, size_t size) {
    for (const char *end = from + size; from < end;) {
        struct run_head run;
        struct span span;
        if ((size_t)(end - from) < sizeof run) {
            return false;
        }
        memcpy(&run, from, sizeof run);
        from += sizeof run;
        if (run.first_id / storage->lane_count >= POSITION_LIMIT) {
            return false;
        }
        struct row row = row_of_id(storage, run.first_id);
        if (!lane_span(&storage->lanes[row.lane], storage->lane_rows, &span)) {
            return false;
        }
        for (uint32_t i = 0; i < run.rows; i++, row = row_plus(storage, row, 1)) {
            uint8_t bits = from < end ? (uint8_t)*from : 0;
            size_t taken =
                1 + leaf_bytes(storage) + (bits & IS_UPDATED ? values_bytes(storage) : 0);
            if ((size_t)(end - from) < taken || bits > KNOWN_BITS ||
                (bits & IS_UPDATED && !storage->updates)) {
                return false;
            }
            if (row.position >= span.oldest && row.position < span.end) {
                restore_row(storage, row, from);
            }
            from += taken;
        }
    }
    return true;
}
