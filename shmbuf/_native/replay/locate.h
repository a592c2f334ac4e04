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

static inline uint64_t block_number(const struct storage *storage, uint64_t position) {
    return unit_number(&storage->block_pool, position);
}

static inline size_t block_of(const struct storage *storage, struct row row) {
    return block_number(storage, row.cell);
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

static inline struct row locate(const struct storage *storage, size_t lane, uint64_t position) {
    return locate_in(&storage->block_pool, lane, position);
}

/* The row with the cell and the offset that it has in the `row_pool`. */
static inline struct row cached_row(const struct storage *storage, struct row row) {
    return __builtin_expect(storage->cached, 0)
               ? locate_in(&storage->cache_pool, row.lane, row.position)
               : row;
}

/* How many rows lie side by side from this one on. */
static inline size_t contiguous_rows(const struct storage *storage, struct row row) {
    return storage->block_rows - row.offset;
}

/* NULL unless the row has been read from disk. If it was gone by then, it has no bytes. */
static inline const struct loaded_row *loaded_row(const struct storage *storage, struct row row) {
    return __builtin_expect(storage->scratch != NULL, 0)
               ? scratch_row(storage->scratch, row.lane, row.position)
               : NULL;
}

/* As `contiguous_rows`, but the rows' bytes must lie side by side too. */
static inline size_t contiguous_bytes(const struct storage *storage, struct row row) {
    size_t rows = storage->scratch ? 1 : contiguous_rows(storage, row);
    return storage->cached
               ? MIN(rows, storage->cache_pool.unit_rows - cached_row(storage, row).offset)
               : rows;
}

/* The row `count` positions on. It divides only where the memory is not contiguous. */
static inline struct row row_plus(const struct storage *storage, struct row row, size_t count) {
    return count < contiguous_rows(storage, row)
               ? (struct row){row.position + count, row.cell + count, row.offset + count, row.lane}
               : locate(storage, row.lane, row.position + count);
}

/* The same env one step later, or earlier. */
static inline struct row step_after(const struct storage *storage, struct row row) {
    return row_plus(storage, row, storage->envs);
}

static inline struct row step_before(const struct storage *storage, struct row row) {
    size_t envs = storage->envs;
    return row.offset >= envs
               ? (struct row){row.position - envs, row.cell - envs, row.offset - envs, row.lane}
               : locate(storage, row.lane, row.position - envs);
}

/* The row that the cell is for now, which may not be committed yet. False if it is in no lane. */
static inline bool row_in_cell(const struct storage *storage, size_t cell, struct row *row) {
    size_t block = block_number(storage, cell), offset = cell - block * storage->block_rows;
    struct owner owner;
    if (block >= storage->block_count || !pool_owner(&storage->block_pool, block, &owner)) {
        return false;
    }
    *row = locate(storage, owner.lane,
                  block_number(storage, owner.position) * storage->block_rows + offset);
    return row->cell == cell;
}

static inline int64_t id_of(const struct storage *storage, struct row row) {
    return (int64_t)(row.position * storage->lane_count + row.lane);
}

static inline struct row row_of_id(const struct storage *storage, uint64_t id) {
    return locate(storage, id % storage->lane_count, id / storage->lane_count);
}

static inline char *row_at(const struct storage *storage, struct row row) {
    if (__builtin_expect(!storage->cached, 1)) {
        return storage->rows + row.cell * storage->row_bytes;
    }
    const struct loaded_row *loaded = loaded_row(storage, row);
    return loaded ? (char *)(loaded->bytes ? loaded->bytes : storage->nothing)
                  : storage->rows + cached_row(storage, row).cell * storage->row_bytes;
}

static inline word *final_offset_of(const struct storage *storage, struct row row) {
    return &storage->final_offsets[cached_row(storage, row).cell];
}

/* What a row takes of the `row_pool`'s own arrays. */
static inline size_t cached_row_bytes(const struct storage *storage) {
    return storage->row_bytes + (storage->final_bytes ? sizeof(word) : 0);
}

/* With a store, of a row that is below its lane's `written` or cache floor. */
static inline uint64_t location_of(const struct storage *storage, struct row row) {
    return load_relaxed(&storage->locations[row.cell]);
}

static inline uint8_t flags_at(const struct storage *storage, size_t cell) {
    return __atomic_load_n(&storage->flags[cell], __ATOMIC_RELAXED);
}

/* Whether all that was read of the row before this call is whole. */
static inline bool row_is_intact(const struct storage *storage, size_t lane, uint64_t position) {
    return position >= lane_oldest_intact(&storage->lanes[lane]);
}

/* With a store, the same for its bytes in memory. If not, they are on disk. */
static inline bool row_is_cached(const struct storage *storage, size_t lane, uint64_t position) {
    return position >= lane_oldest_cached(&storage->lanes[lane]);
}

/* False once the row has aged out, which can be before its memory is reused. */
static inline bool row_is_held(const struct storage *storage, size_t lane, uint64_t position) {
    return position >= lane_oldest_held(&storage->lanes[lane], storage->lane_rows);
}

/* What a reader has copied before this call is whole from this position on. With a store, a row
 * that has aged out may have lost its file. */
static inline uint64_t oldest_readable(const struct storage *storage, size_t lane) {
    return storage->cached ? lane_oldest_held(&storage->lanes[lane], storage->lane_rows)
                           : lane_oldest_intact(&storage->lanes[lane]);
}

/* Whether that many steps were intact when their bytes were read just now. It is for actions that
 * cannot wait for the check of the whole copy, such as reporting a bad value. */
static inline bool steps_are_whole(const struct storage *storage, struct row row, size_t count) {
    bool whole = row.position >= oldest_readable(storage, row.lane);
    for (; count && loaded_row(storage, row); count--) {
        row = step_after(storage, row);
    }
    return whole && (!storage->cached || !count || row_is_cached(storage, row.lane, row.position));
}

static inline size_t pending_bytes(const struct storage *storage) {
    size_t values = storage->envs * storage->plain_final_bytes;
    return sizeof(struct pending) + (values + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

static inline struct pending *pending_at(const struct storage *storage, size_t lane, bool second) {
    return (struct pending *)(storage->pending + (2 * lane + second) * pending_bytes(storage));
}

/* The pending next values of the step that ends at `end`, or NULL if the lane has none. */
static inline struct pending *pending_of(const struct storage *storage, size_t lane, uint64_t end) {
    for (int second = 0; end && storage->final_bytes && second < 2; second++) {
        if (load_acquire(&pending_at(storage, lane, second)->end) == end) { /* [pending] */
            return pending_at(storage, lane, second);
        }
    }
    return NULL;
}

/* A writer calls this between raising the floor and copying. memcpy may use streaming stores for
 * large values, and a release does not order those. No memcpy does so for a page or less. */
static inline void fence_for_large_values(const struct storage *storage) {
    if (MAX(storage->plain_row_bytes, storage->plain_final_bytes) > 4096) {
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
static inline const char *log_at(const struct storage *storage, uint64_t offset, size_t size) {
    offset = offset / LOG_ALIGNMENT * LOG_ALIGNMENT;
    size_t block = offset / storage->log_block_bytes;
    bool present = offset < storage->log_bytes && pool_has_memory(&storage->log_pool, block) &&
                   offset + size <= (block + 1) * storage->log_block_bytes;
    return present ? storage->log + offset : NULL;
}

/* The same in the log that the row's references count in, which is its file if it came from one. */
static inline const char *log_of_row(const struct storage *storage, struct row row, uint64_t offset,
                                     size_t size) {
    const struct loaded_row *loaded = loaded_row(storage, row);
    return loaded ? scratch_entry(storage->scratch, loaded, offset, size)
                  : log_at(storage, offset, size);
}

/* Whether the row's place in the pool has no memory, so that it must not be touched. Flags that
 * were being overwritten can lead to such a row: one that nobody has read from disk, or one beyond
 * its lane's end. */
static inline bool lacks_memory(const struct storage *storage, struct row row) {
    struct row cached = cached_row(storage, row);
    return (cached.offset < storage->envs || storage->scratch) && !loaded_row(storage, row) &&
           !pool_has_memory(storage->row_pool, unit_number(storage->row_pool, cached.cell));
}

/* The row's final observation. Call it only once the row's flags have shown that it has one. */
static inline const char *final_obs_of(const struct storage *storage, struct row row) {
    __atomic_load_n(&storage->flags[row.cell], __ATOMIC_ACQUIRE); /* [break] */
    const struct loaded_row *loaded = loaded_row(storage, row);
    const char *final =
        loaded ? loaded->final
        : storage->scratch && lacks_memory(storage, row)
            ? NULL
            : log_at(storage, load_relaxed(final_offset_of(storage, row)), storage->final_bytes);
    return final ? final : storage->nothing;
}

static inline struct update *update_at(const struct storage *storage, size_t cell) {
    return (struct update *)(storage->updates + cell * storage->update_bytes);
}

static inline struct journal *journal_at(const struct storage *storage, size_t index) {
    return (struct journal *)(storage->journals + index * storage->journal_bytes);
}

static inline size_t journal_in(uint64_t state) {
    return state & ((1 << UPDATE_JOURNAL_BITS) - 1);
}

static inline char *record_values(const struct update_record *record) {
    return (char *)record->values;
}

static inline uint64_t update_stamp(const struct storage *storage, struct row row) {
    return (uint64_t)id_of(storage, row) + 1;
}

/* The row's latest update, or NULL if it has its values as added. */
const struct update_record *updated_record(const struct storage *storage, struct row row);

/* Call these before and after reading mutable values of that many steps of one env. If updates
 * came, read them again. */
uint64_t update_versions(const struct storage *storage, struct row first, size_t steps);

static inline bool updates_came(const struct storage *storage, struct row first, size_t steps,
                                uint64_t versions) {
    fence_acquire(); /* [update] */
    return update_versions(storage, first, steps) != versions;
}

/* A value or its reference, with the row and the column that it was stored as. */
struct stored {
    const char *at;
    const struct column *column;
    struct row row;
};

static inline struct stored stored_in_row(const struct storage *storage,
                                          const struct column *column, struct row row) {
    const struct update_record *record = column->mutable ? updated_record(storage, row) : NULL;
    return (struct stored){record ? record_values(record) + column->update_offset
                                  : row_at(storage, row) + column->offset,
                           column, row};
}

/* Where the row's value lies. Stored once, that is its final or else the next row, which the caller
 * must know to follow from it. Where torn flags have promised one, it may lie in no block. */
static inline struct stored value_of(const struct storage *storage, const struct column *column,
                                     struct row row) {
    if (column->in_row) {
        return stored_in_row(storage, column, row);
    }
    if (has_final_obs(flags_at(storage, row.cell))) {
        return (struct stored){final_obs_of(storage, row) + column->offset, column, row};
    }
    struct stored next =
        stored_in_row(storage, &storage->columns[column->source], step_after(storage, row));
    if (lacks_memory(storage, next.row)) {
        next.at = storage->nothing + next.column->offset;
    }
    return next;
}
