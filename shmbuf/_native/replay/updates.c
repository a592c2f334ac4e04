#include "updates.h"

#include "../disk/disk_read.h"
#include "../futex.h"
#include "../kernels/copy.h"
#include "change_marks.h"
#include "given_ids.h"

#include <stdlib.h>
#include <time.h>

/* An updater holds a cell for the time of one copy, and of any wait for a processor. */
#define MOST_WAIT_NS 20000000
#define SPIN_NS 20000
#define NAP_NS 100000
#define MOST_RETRIES 12
#define MOST_SWAPS 16
#define LEAST_PAUSE_NS 20000
#define ROWS_PER_READ 256
#define ROWS_AHEAD 8
#define ORIGINALS_BYTES ((size_t)256 << 10)
/* In a journal's target: the cell had memory when it was announced, and so still has. */
#define TARGET_HELD (UINT64_C(1) << 63)

struct updater {
    struct storage *storage;
    size_t index; /* of its journal */
    const char *const *values;
    const int64_t *ids;
    size_t count;
    volatile size_t next, late;
    struct effort *effort;
    /* With a store, if some mutable fields are left out: a record of each row's values as added,
     * for the ids from `first` on. Its stamp is 0 if the row is not held. */
    char *originals;
    size_t first, together;
    struct hold {
        uint64_t cell, state;
    } given_up[MOST_JOURNALS]; /* by journal, so that a stopped holder costs one wait a call */
};

static size_t record_bytes(const struct storage *storage) {
    return storage->update_bytes - offsetof(struct update, record);
}

static struct update_record *original_of(const struct updater *updater, size_t item) {
    return (struct update_record *)(updater->originals +
                                    (item - updater->first) * record_bytes(updater->storage));
}

static bool take_journal(struct storage *storage, struct journal *journal, uint64_t holder) {
    return atomic_compare_exchange_strong_explicit(&journal->holder, &holder, storage->ticket,
                                                   memory_order_acquire, /* [journal] */
                                                   memory_order_relaxed);
}

static void leave_journal(struct journal *journal) {
    store_release(&journal->target, 0); /* [target] */
    store_release(&journal->holder, 0); /* [journal] */
}

static uint64_t next_state(uint64_t state, size_t journal_after) {
    return ((state >> UPDATE_JOURNAL_BITS) + 1) << UPDATE_JOURNAL_BITS | journal_after;
}

/* Between a change of state and the writes that it covers. */
static void fence_before_record(const struct storage *storage) {
    fence_release(); /* [update] */
    fence_for_large_values(storage);
}

static void copy_to_cell(const struct storage *storage, const struct journal *journal,
                         struct update *update, uint64_t state) {
    fence_before_record(storage);
    store_relaxed(&update->record.stamp, load_relaxed(&journal->record.stamp));
    CRASH_POINT("update.half_copied");
    copy_one(record_values(&update->record), record_values(&journal->record),
             record_bytes(storage) - sizeof(struct update_record));
    CRASH_POINT("update.copied");
    store_release(&update->state, next_state(state, 0)); /* [update] */
    fence_before_record(storage);
}

static void recover(struct storage *storage, size_t index) {
    struct journal *journal = journal_at(storage, index);
    uint64_t holder = load_relaxed(&journal->holder);
    bool is_ticket = holder < TICKET_LIMIT; /* no lock tells of a damaged one */
    if (!holder || holder == storage->ticket ||
        (is_ticket && byte_is_locked(storage->block_pool.probe_descriptor, holder)) ||
        !take_journal(storage, journal, holder)) {
        return;
    }
    CRASH_POINT("update.recovering");
    uint64_t target = load_relaxed(&journal->target), cell = (target & ~TARGET_HELD) - 1;
    if (target & TARGET_HELD && cell < storage->block_count * storage->block_rows) {
        struct update *update = update_at(storage, cell);
        uint64_t state = load_acquire(&update->state); /* [update] */
        if (journal_in(state) == index + 1) {
            changes_mark_update(storage, cell);
            copy_to_cell(storage, journal, update, state);
        }
    }
    leave_journal(journal);
}

void updates_recover(struct storage *storage) {
    for (size_t index = 0; index < storage->journal_count; index++) {
        recover(storage, index);
    }
}

size_t updates_cells_in_use(const struct storage *storage, size_t *cells) {
    size_t count = 0;
    atomic_thread_fence(memory_order_seq_cst); /* [target] */
    for (size_t index = 0; index < storage->journal_count; index++) {
        uint64_t target = load_acquire(&journal_at(storage, index)->target); /* [target] */
        uint64_t cell = (target & ~TARGET_HELD) - 1;
        if (cell < storage->block_count * storage->block_rows) {
            cells[count++] = cell;
        }
    }
    return count;
}

/* Returns whether the cell's state has moved on from one that names a journal. A journal keeps its
 * target until then, so a state that names one with another target is damaged. */
static bool outwait(struct updater *updater, size_t cell, uint64_t state) {
    struct storage *storage = updater->storage;
    size_t index = MIN(journal_in(state), storage->journal_count) - 1;
    struct hold *given_up = &updater->given_up[index];
    bool in_vain = given_up->cell == cell && given_up->state == state;
    for (uint64_t start = clock_ns();;) {
        uint64_t waited = clock_ns() - start;
        uint64_t target = load_acquire(&journal_at(storage, index)->target); /* [target] */
        if (load_relaxed(&update_at(storage, cell)->state) != state) {
            return true;
        }
        if (in_vain || target != ((cell + 1) | TARGET_HELD)) {
            return false;
        }
        if (waited > MOST_WAIT_NS) {
            *given_up = (struct hold){cell, state};
            in_vain = true;
        } else if (waited > SPIN_NS) {
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
        }
        if (waited > SPIN_NS) {
            recover(storage, index);
        }
    }
}

/* Fills the journal with the row's present values and the given ones. Returns whether any of those
 * that it kept is bad. */
static bool build_record(const struct updater *updater, struct row row, size_t item,
                         struct update_record *record) {
    const struct storage *storage = updater->storage;
    const struct update_record *present = updated_record(storage, row);
    if (!present && updater->originals) {
        present = original_of(updater, item);
    }
    bool kept_any = false;
    for (size_t c = 0; c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (!column->mutable) {
            continue;
        }
        kept_any |= !updater->values[c];
        copy_one(record_values(record) + column->update_offset,
                 updater->values[c] ? updater->values[c] + item * column->size
                 : present          ? record_values(present) + column->update_offset
                                    : row_at(storage, row) + column->offset,
                 column->size);
    }
    return kept_any && present && load_relaxed(&present->stamp) & UPDATE_IS_BAD;
}

/* A value is also held to the checks of the next stacks that it is a frame of. */
static size_t find_bad_values(const struct updater *updater, const struct update_record *record,
                              struct finding *found) {
    const struct storage *storage = updater->storage;
    size_t total = 0;
    for (const struct column *column = storage->columns;
         column < storage->columns + storage->column_count; column++) {
        size_t own = (size_t)(column - storage->columns);
        size_t sources[] = {own, column->frames > 1 ? column->source : own};
        for (size_t s = 0; column->value_checks && s <= (sources[1] != own); s++) {
            const char *value = record_values(record) + storage->columns[sources[s]].update_offset;
            if (updater->values[sources[s]] && !(s && total) &&
                !checklist_passes(column->value_checks, value)) {
                total = checklist_collect(column->value_checks, value, found, total,
                                          FINDINGS_PER_RECORD);
            }
        }
    }
    return total;
}

static void report(struct storage *storage, struct row row, const struct finding *found,
                   size_t total) {
    if (total && guard_is_on(storage->findings)) {
        struct event about = {
            .buffer = storage->buffer_index, .writer = row.lane, .position = row.position};
        findings_halt_if_asked(storage->findings);
        findings_append(storage->findings, storage->control, about, found, total);
    }
}

bool updates_allow_retry(const struct storage *storage, unsigned failures, size_t bytes) {
    if (failures > 1 && failures <= MOST_RETRIES) {
        uint64_t copy_ns = LEAST_PAUSE_NS + bytes / 4;
        store_relaxed(&storage->control[UPDATE_PAUSE_NS], copy_ns << (failures - 2));
    }
    return failures <= MOST_RETRIES;
}

/* Each request pauses one updater once, so a reader that is stopped or dead holds nobody up. */
static void pause_if_asked(const struct storage *storage) {
    word *asked = &storage->control[UPDATE_PAUSE_NS];
    if (load_relaxed(asked)) {
        uint64_t ns = atomic_exchange_explicit(asked, 0, memory_order_relaxed);
        nanosleep(&(struct timespec){.tv_nsec = (long)MIN(ns, LONGEST_SLEEP_NS)}, NULL);
    }
}

/* OVERTAKEN if it came too late, and UNFINISHED if other updates kept coming first. */
static enum outcome update_row(struct updater *updater, struct row row, size_t item) {
    struct storage *storage = updater->storage;
    struct journal *journal = journal_at(storage, updater->index);
    struct update *update = update_at(storage, row.cell);
    pause_if_asked(storage);
    store_release(&journal->target, row.cell + 1); /* [target] */
    if (storage->elastic && !storage->cached) {
        atomic_thread_fence(memory_order_seq_cst); /* [target] */
    }
    CRASH_POINT("update.announced");
    if (!row_is_intact(storage, row.lane, row.position)) {
        return OVERTAKEN;
    }
    store_relaxed(&journal->target, (row.cell + 1) | TARGET_HELD);
    CRASH_POINT("update.held");
    for (int swaps = 0; swaps < MOST_SWAPS; swaps++) {
        uint64_t state = load_acquire(&update->state); /* [update] */
        if (journal_in(state)) {
            if (!outwait(updater, row.cell, state)) {
                return OVERTAKEN;
            }
            continue;
        }
        struct finding found[FINDINGS_PER_RECORD];
        bool kept_bad = build_record(updater, row, item, &journal->record);
        size_t bad = find_bad_values(updater, &journal->record, found);
        /* After the state was read: an update of a successor fails either this or the swap. */
        if (!row_is_intact(storage, row.lane, row.position)) {
            return OVERTAKEN;
        }
        if (bad && findings_withhold(storage->findings)) {
            report(storage, row, found, bad);
            return DONE;
        }
        store_relaxed(&journal->record.stamp,
                      update_stamp(storage, row) | (bad || kept_bad ? UPDATE_IS_BAD : 0));
        CRASH_POINT("update.built");
        uint64_t swapped = next_state(state, updater->index + 1);
        if (atomic_compare_exchange_strong_explicit(&update->state, &state, swapped,
                                                    memory_order_acq_rel, /* [update] */
                                                    memory_order_relaxed)) {
            CRASH_POINT("update.swapped");
            changes_mark_update(storage, row.cell);
            report(storage, row, found, bad);
            copy_to_cell(storage, journal, update, swapped);
            return DONE;
        }
    }
    return UNFINISHED;
}

/* The table that leads to a row's cell is read after the commit that covers it. */
static bool find_row(const struct storage *storage, int64_t id, struct row *row) {
    struct span span;
    size_t lane = (uint64_t)id % storage->lane_count;
    uint64_t position = (uint64_t)id / storage->lane_count;
    if (!lane_span(&storage->lanes[lane], storage->lane_rows, &span) || position < span.oldest ||
        position >= span.end) {
        return false;
    }
    *row = locate(storage, lane, position);
    return true;
}

static struct steps step_of_original(void *context, size_t item) {
    const struct updater *updater = context;
    uint64_t stamp = load_relaxed(&original_of(updater, updater->first + item)->stamp);
    return (struct steps){row_of_id(updater->storage, stamp ? stamp - 1 : 0), stamp != 0};
}

static enum outcome copy_originals(void *context, struct storage *storage, size_t item,
                                   size_t end) {
    const struct updater *updater = context;
    for (; item < end; item++) {
        struct steps step = step_of_original(context, item);
        char *to = record_values(original_of(updater, updater->first + item));
        for (size_t c = 0; step.count && c < storage->column_count; c++) {
            const struct column *column = &storage->columns[c];
            if (column->mutable && !updater->values[c]) {
                copy_one(to + column->update_offset, row_at(storage, step.first) + column->offset,
                         column->size);
            }
        }
    }
    return DONE;
}

/* Reads the rows' mutable values as they were added. That comes before the updates, so that no
 * update waits for the disk while others wait for it. */
static enum outcome read_originals(struct updater *updater, size_t first, size_t end) {
    struct storage *storage = updater->storage;
    updater->first = first;
    for (size_t i = first; i < end; i++) {
        struct row row;
        int64_t id = own_id(storage, updater->ids[i]);
        store_relaxed(&original_of(updater, i)->stamp,
                      id >= 0 && find_row(storage, id, &row) ? update_stamp(storage, row) : 0);
    }
    return disk_read(storage,
                     &(struct row_task){end - first, step_of_original, copy_originals, updater},
                     updater->effort);
}

static bool keeps_any_value(const struct storage *storage, const char *const *values) {
    bool keeps = false;
    for (size_t c = 0; c < storage->column_count; c++) {
        keeps |= storage->columns[c].mutable && !values[c];
    }
    return keeps;
}

static enum outcome update_some(void *context) {
    struct updater *updater = context;
    struct storage *storage = updater->storage;
    size_t i = updater->next, end = MIN(i + updater->together, updater->count);
    if (updater->originals && read_originals(updater, i, end) != DONE) {
        return updater->effort->failure;
    }
    for (; i < end; updater->next = ++i) {
        struct row row;
        int64_t id = own_id(storage, updater->ids[i]);
        if (i + ROWS_AHEAD < updater->count) {
            uint64_t ahead = (uint64_t)own_id(storage, updater->ids[i + ROWS_AHEAD]);
            prefetch_row((const char *)update_at(storage, row_of_id(storage, ahead).cell),
                         storage->update_bytes);
        }
        bool held = id >= 0 && find_row(storage, id, &row) &&
                    (!updater->originals || load_relaxed(&original_of(updater, i)->stamp));
        enum outcome outcome = id < 0 ? DONE : held ? update_row(updater, row, i) : OVERTAKEN;
        if (outcome == UNFINISHED) {
            return outcome;
        }
        updater->late += outcome == OVERTAKEN;
    }
    return DONE;
}

enum outcome updates_write(struct storage *storage, const int64_t *ids, size_t count,
                           const char *const *values, struct update_progress *progress,
                           struct effort *effort) {
    struct updater updater = {.storage = storage,
                              .values = values,
                              .ids = ids,
                              .count = count,
                              .next = progress->next,
                              .effort = effort,
                              .together = ROWS_PER_READ};
    updates_recover(storage);
    while (!take_journal(storage, journal_at(storage, updater.index), 0)) {
        if (++updater.index == storage->journal_count) {
            return STARVED;
        }
    }
    enum outcome outcome = DONE;
    if (storage->cached && keeps_any_value(storage, values)) {
        updater.together = MIN(1 + ORIGINALS_BYTES / record_bytes(storage), ROWS_PER_READ);
        updater.originals = malloc(updater.together * record_bytes(storage));
        outcome = updater.originals ? DONE : NO_MEMORY;
    }
    while (outcome == DONE && updater.next < count) {
        outcome = readers_run(&storage->readers, update_some, &updater);
    }
    free(updater.originals);
    *progress = (struct update_progress){updater.next, progress->late + updater.late};
    CRASH_POINT("update.leaving");
    leave_journal(journal_at(storage, updater.index));
    count_up(&storage->control[LATE_UPDATES], updater.late);
    return outcome;
}

bool updates_apply(const struct storage *storage, struct row first, size_t count, char *rows) {
    for (size_t i = 0; i < count; i++, rows += storage->row_bytes) {
        struct row row = row_plus(storage, first, i);
        for (unsigned failures = 1;; failures++) {
            uint64_t versions = update_versions(storage, row, 1);
            for (const struct column *column = storage->columns;
                 column < storage->columns + storage->column_count; column++) {
                if (column->mutable) {
                    copy_one(rows + column->offset, stored_in_row(storage, column, row).at,
                             column->size);
                }
            }
            if (!updates_came(storage, row, 1, versions)) {
                break;
            }
            if (!updates_allow_retry(storage, failures, storage->update_bytes)) {
                return false;
            }
        }
    }
    return true;
}
