#include "append.h"

#include "../futex.h"
#include "../kernels/copy.h"
#include "final_obs.h"
#include "links.h"
#include "log.h"
#include "unwritten.h"

#include <math.h>
#include <string.h>

/* Works out the piece's flags. If packing compares the rows, the links are added after that. */
static void flag_piece(const struct storage *storage, struct appender *appender,
                       const struct addition *addition, struct piece *piece) {
    uint8_t *flags = appender->flags;
    memset(flags, 0, piece->count);
    for (size_t i = 0; addition->valid && i < piece->count; i++) {
        flags[i] = addition->valid[piece->first + i] ? 0 : ROW_INVALID;
    }
    if (storage->episodic) {
        mark_ends(storage, addition, piece->first, piece->count, flags);
        if (appender->packing.comparison) {
            memset(appender->comparison.differs, 0, piece->count);
        } else {
            link_piece(storage, appender, addition, piece);
        }
    }
    for (size_t i = 0; addition->valid && i < piece->count; i++) {
        piece->invalid += flags[i] & ROW_INVALID;
    }
}

/* Puts the piece's compressed values into the log, and returns the sources of its rows. */
static const struct source *encode_piece(struct storage *storage, struct appender *appender,
                                         const struct addition *addition,
                                         const struct piece *piece) {
    for (size_t c = 0; c < storage->column_count; c++) {
        appender->sources[c] =
            storage->columns[c].compressed
                ? (struct source){(const char *)references_of(appender, c), sizeof(uint64_t)}
                : (struct source){value_at(addition, c, piece->first), addition->sources[c].stride};
    }
    for (size_t i = 0; i < piece->count; i++) {
        for (size_t c = 0; c < storage->column_count; c++) {
            const struct column *column = &storage->columns[c];
            if (column->compressed && column->in_row &&
                !encode_value(&appender->encoder, storage, &appender->grower, column,
                              row_plus(storage, piece->start, i),
                              value_at(addition, c, piece->first + i),
                              references_of(appender, c) + i)) {
                return NULL;
            }
        }
    }
    return appender->sources;
}

static bool write_piece(struct storage *storage, struct appender *appender,
                        const struct addition *addition, struct piece *piece) {
    size_t cell = piece->start.cell;
    size_t cached_cell = storage->cached ? appender->next.cached.row.cell : cell;
    const struct source *sources = addition->sources;
    if (storage->largest_compressed &&
        !(sources = encode_piece(storage, appender, addition, piece))) {
        return false;
    }
    fence_for_large_values(storage);
    pack_rows(&appender->packing, sources, addition->castings,
              storage->largest_compressed ? 0 : piece->first, piece->count,
              storage->rows + cached_cell * storage->row_bytes);
    if (appender->packing.comparison) {
        link_piece(storage, appender, addition, piece);
    }
    copy_one((char *)storage->flags + cell, (const char *)appender->flags, piece->count);
    for (size_t i = 0; storage->first_priorities && i < piece->count; i++) {
        float given = addition->priorities ? addition->priorities[piece->first + i] : -1.0f;
        storage->first_priorities[cell + i] =
            addition->links || !addition->priorities ? given : fabsf(given);
    }
    for (size_t i = 0; piece->finals && i < piece->count; i++) {
        uint8_t flags = appender->flags[i];
        if (has_final_obs(flags) && !write_final_obs(storage, appender, addition, piece->first + i,
                                                     row_plus(storage, piece->start, i))) {
            return false;
        }
    }
    if (piece->breaks) {
        count_breaks(&storage->lanes[piece->start.lane], piece->breaks);
    }
    return true;
}

/* Moves the appender to the lane's end. False if that makes no sense. */
static bool seek(const struct storage *storage, struct appender *appender) {
    size_t lane = appender->grower.lane;
    uint64_t end = load_acquire(&storage->lanes[lane].committed.position); /* [commit] */
    if (end != appender->next.indexed.row.position) {
        if (end % storage->envs || end >= POSITION_LIMIT) {
            return false;
        }
        appender->next = places_of(storage, lane, end);
        appender->cut = appender->failed = true;
    }
    return true;
}

static enum outcome failure(struct appender *appender) {
    struct grower *grower = &appender->grower;
    enum outcome outcome = grower->failure;
    grower->failure = DONE;
    log_free_uncommitted(grower->storage, grower->taker.ticket, grower->lane);
    return outcome == DONE ? CORRUPT : outcome;
}

/* If it fails, the lane has the rows that it had, and the piece can be tried again. */
static bool append_piece(struct storage *storage, struct appender *appender,
                         const struct addition *addition, struct piece *piece) {
    flag_piece(storage, appender, addition, piece);
    CRASH_POINT("append.planned");
    if (piece->late_breaks && !write_late_final_obs(storage, appender, appender->last_breaks)) {
        return false;
    }
    enum outcome held = hold_blocks(storage, appender);
    if (held != DONE) {
        appender->grower.failure = held;
        appender->failed = true;
        return false;
    }
    piece->start = appender->next.indexed.row;
    CRASH_POINT("append.claimed");
    bool written = write_piece(storage, appender, addition, piece);
    if (written && compares_before_packing(storage)) {
        remember_last_step(storage, &appender->comparison, addition, piece);
    }
    CRASH_POINT("append.written");
    if (written) {
        lane_commit(&storage->lanes[piece->start.lane], piece->start.position + piece->count,
                    piece->invalid);
    }
    CRASH_POINT("append.committed");
    unlock_blocks(storage, &appender->next);
    appender->failed = !written;
    return written;
}

enum outcome append_rows(struct storage *storage, struct appender *appender,
                         const struct addition *addition, size_t *added) {
    if (!seek(storage, appender) ||
        (storage->final_bytes && appender->cut && !settle_last_step(storage, appender, NULL))) {
        return failure(appender);
    }
    appender->packing.total_rows = addition->count;
    struct places *next = &appender->next;
    while (*added < addition->count) {
        struct piece piece = {.first = *added};
        piece.count = MIN(MIN(addition->count - *added, appender->piece_rows),
                          rows_left_in_block(&storage->block_pool, &next->indexed));
        if (storage->cached) {
            enum outcome admitted = cache_admit(storage);
            if (admitted != DONE) {
                return admitted;
            }
            piece.count = MIN(piece.count, rows_left_in_block(&storage->cache_pool, &next->cached));
        }
        bool cut = appender->cut;
        if (!append_piece(storage, appender, addition, &piece)) {
            appender->cut = cut;
            return failure(appender);
        }
        if (storage->episodic) {
            copy_one((char *)appender->last_flags,
                     (const char *)appender->flags + piece.count - storage->envs, storage->envs);
        }
        *added += piece.count;
        place_advance(&storage->block_pool, &next->indexed, piece.count);
        if (storage->cached) {
            place_advance(&storage->cache_pool, &next->cached, piece.count);
        }
        appender->author = addition->author;
    }
    signal_nudge(&storage->control[DATA_SIGNAL]);
    return DONE;
}

enum outcome append_break(struct storage *storage, struct appender *appender,
                          const uint8_t *with_next) {
    appender->cut = true;
    return seek(storage, appender) && settle_last_step(storage, appender, with_next)
               ? DONE
               : failure(appender);
}
