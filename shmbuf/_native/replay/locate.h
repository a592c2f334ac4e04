/* Where a row lies, and where each of its values does. Nothing else knows that.
 *
 * A row's position counts the rows that its lane has ever had. Its cell is where it lies, counted
 * over all blocks. Its id is position * lane_count + lane. A "final" is a final observation: the
 * stored-once next values of a row that no other row follows from. */
#pragma once

#include "../disk/scratch.h"
#include "storage.h"

/* A row and where it lies. `offset` counts from the start of its block. */
struct row {
    uint64_t position;
    size_t cell, offset;
    size_t lane;
};

static inline uint64_t block_number(const struct store *store, uint64_t position) {
    return unit_number(&store->block_pool, position);
}

static inline size_t block_of(const struct store *store, struct row row) {
    return block_number(store, row.cell);
}

/* Finds a lane's row in a pool. If the pool does not hold it, the result is some other row's
 * cell. */
static inline struct row locate_in(const struct pool *pool, size_t lane, uint64_t position) {
    uint64_t number = unit_number(pool, position);
    size_t offset = position - number * pool->unit_rows;
    size_t block =
        MIN((size_t)__atomic_load_n(table_entry(&pool->tables, lane, number), __ATOMIC_RELAXED),
            pool->count - 1);
    return (struct row){position, block * pool->unit_rows + offset, offset, lane};
}

static inline struct row locate(const struct store *store, size_t lane, uint64_t position) {
    return locate_in(&store->block_pool, lane, position);
}

/* The row with the cell and the offset that it has in the `row_pool`. */
static inline struct row cached_row(const struct store *store, struct row row) {
    return __builtin_expect(store->cached, 0)
               ? locate_in(&store->cache_pool, row.lane, row.position)
               : row;
}

/* How many rows lie side by side from this one on. */
static inline size_t contiguous_rows(const struct store *store, struct row row) {
    return store->block_rows - row.offset;
}

/* NULL unless the row has been read from disk. If it was gone by then, it has no bytes. */
static inline const struct loaded_row *loaded_row(const struct store *store, struct row row) {
    return __builtin_expect(store->scratch != NULL, 0)
               ? scratch_row(store->scratch, row.lane, row.position)
               : NULL;
}

/* As `contiguous_rows`, but the rows' bytes must lie side by side too. */
static inline size_t contiguous_bytes(const struct store *store, struct row row) {
    size_t rows = store->scratch ? 1 : contiguous_rows(store, row);
    return store->cached ? MIN(rows, store->cache_pool.unit_rows - cached_row(store, row).offset)
                         : rows;
}

/* The row `count` positions on. It divides only where the memory is not contiguous. */
static inline struct row row_plus(const struct store *store, struct row row, size_t count) {
    return count < contiguous_rows(store, row)
               ? (struct row){row.position + count, row.cell + count, row.offset + count, row.lane}
               : locate(store, row.lane, row.position + count);
}

/* The same env one step later, or earlier. */
static inline struct row step_after(const struct store *store, struct row row) {
    return row_plus(store, row, store->envs);
}

static inline struct row step_before(const struct store *store, struct row row) {
    size_t envs = store->envs;
    return row.offset >= envs
               ? (struct row){row.position - envs, row.cell - envs, row.offset - envs, row.lane}
               : locate(store, row.lane, row.position - envs);
}

/* The row that the cell is for now, which may not be committed yet. False if it is in no lane. */
static inline bool row_in_cell(const struct store *store, size_t cell, struct row *row) {
    size_t block = block_number(store, cell), offset = cell - block * store->block_rows;
    struct owner owner;
    if (block >= store->block_count || !pool_owner(&store->block_pool, block, &owner)) {
        return false;
    }
    *row =
        locate(store, owner.lane, block_number(store, owner.position) * store->block_rows + offset);
    return row->cell == cell;
}

static inline int64_t id_of(const struct store *store, struct row row) {
    return (int64_t)(row.position * store->lane_count + row.lane);
}

static inline struct row row_of_id(const struct store *store, uint64_t id) {
    return locate(store, id % store->lane_count, id / store->lane_count);
}

static inline char *row_at(const struct store *store, struct row row) {
    if (__builtin_expect(!store->cached, 1)) {
        return store->rows + row.cell * store->row_bytes;
    }
    const struct loaded_row *loaded = loaded_row(store, row);
    return loaded ? (char *)(loaded->bytes ? loaded->bytes : store->nothing)
                  : store->rows + cached_row(store, row).cell * store->row_bytes;
}

static inline word *final_offset_of(const struct store *store, struct row row) {
    return &store->final_offsets[cached_row(store, row).cell];
}

/* What a row takes of the `row_pool`'s own arrays. */
static inline size_t cached_row_bytes(const struct store *store) {
    return store->row_bytes + (store->final_bytes ? sizeof(word) : 0);
}

/* With a store, of a row that is below its lane's `written` or cache floor. */
static inline uint64_t location_of(const struct store *store, struct row row) {
    return load_relaxed(&store->locations[row.cell]);
}

static inline uint8_t flags_at(const struct store *store, size_t cell) {
    return __atomic_load_n(&store->flags[cell], __ATOMIC_RELAXED);
}

/* Whether all that was read of the row before this call is whole. */
static inline bool row_is_intact(const struct store *store, size_t lane, uint64_t position) {
    return position >= lane_oldest_intact(&store->lanes[lane]);
}

/* With a store, the same for its bytes in memory. If not, they are on disk. */
static inline bool row_is_cached(const struct store *store, size_t lane, uint64_t position) {
    return position >= lane_oldest_cached(&store->lanes[lane]);
}

/* False once the row has aged out, which can be before its memory is reused. */
static inline bool row_is_held(const struct store *store, size_t lane, uint64_t position) {
    return position >= lane_oldest_held(&store->lanes[lane], store->lane_rows);
}

/* What a reader has copied before this call is whole from this position on. With a store, a row
 * that has aged out may have lost its file. */
static inline uint64_t oldest_readable(const struct store *store, size_t lane) {
    return store->cached ? lane_oldest_held(&store->lanes[lane], store->lane_rows)
                         : lane_oldest_intact(&store->lanes[lane]);
}

/* Whether that many steps were intact when their bytes were read just now. It is for actions that
 * cannot wait for the check of the whole copy, such as reporting a bad value. */
static inline bool steps_are_whole(const struct store *store, struct row row, size_t count) {
    bool whole = row.position >= oldest_readable(store, row.lane);
    for (; count && loaded_row(store, row); count--) {
        row = step_after(store, row);
    }
    return whole && (!store->cached || !count || row_is_cached(store, row.lane, row.position));
}

static inline size_t pending_bytes(const struct store *store) {
    size_t values = store->envs * store->plain_final_bytes;
    return sizeof(struct pending) + (values + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

static inline struct pending *pending_at(const struct store *store, size_t lane, bool second) {
    return (struct pending *)(store->pending + (2 * lane + second) * pending_bytes(store));
}

/* The pending next values of the step that ends at `end`, or NULL if the lane has none. */
static inline struct pending *pending_of(const struct store *store, size_t lane, uint64_t end) {
    for (int second = 0; end && store->final_bytes && second < 2; second++) {
        if (load_acquire(&pending_at(store, lane, second)->end) == end) { /* [pending] */
            return pending_at(store, lane, second);
        }
    }
    return NULL;
}

/* A writer calls this between raising the floor and copying. memcpy may use streaming stores for
 * large values, and a release does not order those. No memcpy does so for a page or less. */
static inline void fence_for_large_values(const struct store *store) {
    if (MAX(store->plain_row_bytes, store->plain_final_bytes) > 4096) {
        atomic_thread_fence(memory_order_seq_cst); /* [claim] */
    }
}

static inline bool ends_episode(uint8_t flags) {
    return (flags & (ROW_ENDS | ROW_BREAKS)) == ROW_ENDS;
}

/* Whether a stored-once row's next observation is a final, and not in the row after it. */
static inline bool has_final_obs(uint8_t flags) {
    return flags & (ROW_ENDS | ROW_BREAKS) && !(flags & ROW_INVALID);
}

/* A torn offset must not lead outside the log, or to a page that was given back. */
static inline const char *log_at(const struct store *store, uint64_t offset, size_t size) {
    offset = offset / LOG_ALIGNMENT * LOG_ALIGNMENT;
    size_t block = offset / store->log_block_bytes;
    bool present = offset < store->log_bytes && pool_has_memory(&store->log_pool, block) &&
                   offset + size <= (block + 1) * store->log_block_bytes;
    return present ? store->log + offset : NULL;
}

/* The same in the log that the row's references count in, which is its file if it came from one. */
static inline const char *log_of_row(const struct store *store, struct row row, uint64_t offset,
                                     size_t size) {
    const struct loaded_row *loaded = loaded_row(store, row);
    return loaded ? scratch_entry(store->scratch, loaded, offset, size)
                  : log_at(store, offset, size);
}

/* Whether the row's place in the pool has no memory, so that it must not be touched. Flags that
 * were being overwritten can lead to such a row: one that nobody has read from disk, or one beyond
 * its lane's end. */
static inline bool lacks_memory(const struct store *store, struct row row) {
    struct row cached = cached_row(store, row);
    return (cached.offset < store->envs || store->scratch) && !loaded_row(store, row) &&
           !pool_has_memory(store->row_pool, unit_number(store->row_pool, cached.cell));
}

/* The row's final observation. Call it only once the row's flags have shown that it has one. */
static inline const char *final_obs_of(const struct store *store, struct row row) {
    __atomic_load_n(&store->flags[row.cell], __ATOMIC_ACQUIRE); /* [break] */
    const struct loaded_row *loaded = loaded_row(store, row);
    const char *final =
        loaded ? loaded->final
        : store->scratch && lacks_memory(store, row)
            ? NULL
            : log_at(store, load_relaxed(final_offset_of(store, row)), store->final_bytes);
    return final ? final : store->nothing;
}

static inline struct update *update_at(const struct store *store, size_t cell) {
    return (struct update *)(store->updates + cell * store->update_bytes);
}

static inline struct journal *journal_at(const struct store *store, size_t index) {
    return (struct journal *)(store->journals + index * store->journal_bytes);
}

static inline size_t journal_in(uint64_t state) {
    return state & ((1 << UPDATE_JOURNAL_BITS) - 1);
}

static inline char *record_values(const struct update_record *record) {
    return (char *)record->values;
}

static inline uint64_t update_stamp(const struct store *store, struct row row) {
    return (uint64_t)id_of(store, row) + 1;
}

/* The row's latest update, or NULL if it has its values as added. */
const struct update_record *updated_record(const struct store *store, struct row row);

/* Call these before and after reading mutable values of that many steps of one env. If updates
 * came, read them again. */
uint64_t update_versions(const struct store *store, struct row first, size_t steps);

static inline bool updates_came(const struct store *store, struct row first, size_t steps,
                                uint64_t versions) {
    fence_acquire(); /* [update] */
    return update_versions(store, first, steps) != versions;
}

/* A value or its reference, with the row and the column that it was stored as. */
struct stored {
    const char *at;
    const struct column *column;
    struct row row;
};

static inline struct stored stored_in_row(const struct store *store, const struct column *column,
                                          struct row row) {
    const struct update_record *record = column->mutable ? updated_record(store, row) : NULL;
    return (struct stored){record ? record_values(record) + column->update_offset
                                  : row_at(store, row) + column->offset,
                           column, row};
}

/* Where the row's value lies. Stored once, that is its final or else the next row, which the caller
 * must know to follow from it. Where torn flags have promised one, it may lie in no block. */
static inline struct stored value_of(const struct store *store, const struct column *column,
                                     struct row row) {
    if (column->in_row) {
        return stored_in_row(store, column, row);
    }
    if (has_final_obs(flags_at(store, row.cell))) {
        return (struct stored){final_obs_of(store, row) + column->offset, column, row};
    }
    struct stored next =
        stored_in_row(store, &store->columns[column->source], step_after(store, row));
    if (lacks_memory(store, next.row)) {
        next.at = store->nothing + next.column->offset;
    }
    return next;
}
