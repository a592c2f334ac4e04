/* Which rows' leaves, updates and verdicts have changed since the last checkpoint.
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

static inline void changes_mark(const struct storage *storage, size_t cell) {
    if (storage->changed) {
        __atomic_store_n(&storage->changed[cell / CELLS_PER_MARK], MARK_CHANGED,
                         __ATOMIC_RELEASE); /* [changed] */
    }
}

static inline void changes_mark_range(const struct storage *storage, size_t cell, size_t count) {
    for (size_t at = cell; storage->changed && at < cell + count;
         at += CELLS_PER_MARK - at % CELLS_PER_MARK) {
        changes_mark(storage, at);
    }
}

static inline void changes_mark_update(const struct storage *storage, size_t cell) {
    if (storage->changed_updates) {
        __atomic_store_n(&storage->changed_updates[cell], 1, __ATOMIC_RELEASE); /* [changed] */
        changes_mark(storage, cell);
    }
}
