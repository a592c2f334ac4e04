/* What a checkpoint saves of rows that are on disk already: their leaves, updates and verdicts.
 *
 * Each group of cells has a mark. Whoever changes a row sets its group's mark afterwards, and a
 * checkpoint takes the mark back before it reads the group. So a change that one checkpoint misses
 * is in the next. An update can be large, so it also has a mark for its own cell. */
#pragma once

#include "locate.h"

#define CELLS_PER_MARK 16

/* A group that was never marked has its rows as they were added. */
#define CHANGE_MARKS(X) X(MARK_SAVED, 1) X(MARK_CHANGED, 2)
enum { CHANGE_MARKS(AS_ENUMERATOR) };

static inline void changes_mark(const struct store *store, size_t cell) {
    if (store->changed) {
        __atomic_store_n(&store->changed[cell / CELLS_PER_MARK], MARK_CHANGED,
                         __ATOMIC_RELEASE); /* [changed] */
    }
}

static inline void changes_mark_range(const struct store *store, size_t cell, size_t count) {
    for (size_t at = cell; store->changed && at < cell + count;
         at += CELLS_PER_MARK - at % CELLS_PER_MARK) {
        changes_mark(store, at);
    }
}

static inline void changes_mark_update(const struct store *store, size_t cell) {
    if (store->changed_updates) {
        __atomic_store_n(&store->changed_updates[cell], 1, __ATOMIC_RELEASE); /* [changed] */
        changes_mark(store, cell);
    }
}

/* One checkpoint's way through the cells. */
struct changes_pass {
    bool everything;   /* also what earlier checkpoints have saved */
    size_t cell, stop; /* the cells in between have lost their mark, and are still to be read */
};

/* Writes the next changes, as docs/formats.md describes them, and counts their bytes in `used`.
 * UNFINISHED if it must be called again, and NO_ROOM if not even one row fits. */
enum outcome changes_take(const struct store *store, struct changes_pass *pass, char *to,
                          size_t size, size_t *used);

/* Puts changes back, in an arena that has no other peer yet. It passes over the rows that are not
 * held, and the leaves that are beyond their lane's `synced` and `leaves_end`. False if the bytes
 * make no sense. */
bool changes_apply(struct store *store, const char *from, size_t size);
