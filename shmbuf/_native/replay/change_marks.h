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
