#include "append.h"

#include "../futex.h"
#include "../kernels/copy.h"
#include "log.h"
#include "row_scan.h"
#include "unwritten.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MOST_PIECE_ROWS 4096

/* The part of an addition that is claimed, written and committed in one go. It is contiguous. */
struct piece {
    size_t first, count; /* in the addition */
    struct row start;
    size_t invalid;
    size_t finals, breaks; /* those of its rows, and how many of them are for a break */
    size_t late_breaks;    /* rows of the step before it that now need a final */
};

static struct places places_of(const struct storage *storage, size_t lane, uint64_t position) {
    return (struct places){place_in(&storage->block_pool, lane, position),
                           place_in(storage->row_pool, lane, position)};
}

/* The next three lock and unlock a row's block in each pool that the buffer has. */
static bool resume_blocks(const struct storage *storage, uint64_t ticket,
                          const struct places *places) {
    if (!block_resume(&storage->block_pool, ticket, &places->indexed)) {
        return false;
    }
    if (storage->cached && !block_resume(&storage->cache_pool, ticket, &places->cached)) {
        block_unlock(&storage->block_pool, &places->indexed);
        return false;
    }
    return true;
}

static inline enum outcome hold_blocks(struct storage *storage, struct appender *appender) {
    const struct taker *taker = &appender->grower.taker;
    struct places *next = &appender->next;
    enum outcome outcome =
        block_hold(storage, &storage->block_pool, taker, &next->indexed, appender->failed);
    if (outcome == DONE && storage->cached) {
        CRASH_POINT("block.index_held");
        outcome = block_hold(storage, &storage->cache_pool, taker, &next->cached, appender->failed);
        if (outcome != DONE) {
            block_unlock(&storage->block_pool, &next->indexed);
        }
    }
    return outcome;
}

static inline void unlock_blocks(const struct storage *storage, const struct places *places) {
    if (storage->cached) {
        block_unlock(&storage->cache_pool, &places->cached);
        CRASH_POINT("block.cache_unlocked");
    }
    block_unlock(&storage->block_pool, &places->indexed);
}

static size_t most_piece_rows(const struct storage *storage) {
    size_t most = storage->block_rows;
    if (storage->largest_compressed) { /* its values must not push each other out of the log */
        most = MIN(most, storage->log_block_bytes / storage->plain_row_bytes);
    }
    return MAX(MIN(most, MOST_PIECE_ROWS) / storage->envs, 1) * storage->envs;
}

/* Whether the continuity check must read the caller's arrays before the rows are packed. Stored
 * once, its result decides which finals the piece needs. And a compressed value is not in the
 * packed row, so packing cannot compare it. */
static bool compares_before_packing(const struct storage *storage) {
    return storage->final_bytes || storage->largest_compressed;
}

bool is_only_packed(const struct storage *storage, size_t column) {
    for (size_t c = 0; compares_before_packing(storage) && c < storage->column_count; c++) {
        if (storage->columns[c].compared && (c == column || storage->columns[c].source == column)) {
            return false;
        }
    }
    const struct column *own = &storage->columns[column];
    return own->in_row && !own->compressed && own->role != ROLE_END_FLAG;
}

static bool comparison_init(struct comparison *comparison, const struct storage *storage,
                            size_t rows) {
    *comparison = (struct comparison){malloc(storage->column_count * sizeof(struct pair)), 0,
                                      storage->envs, malloc(rows)};
    bool made = comparison->pairs && comparison->differs;
    for (size_t c = 0; made && c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (column->compared) {
            size_t bytes = (storage->envs * column->size / CACHE_LINE + 1) * CACHE_LINE;
            char *expected = storage->final_bytes ? NULL : aligned_alloc(CACHE_LINE, bytes);
            comparison->pairs[comparison->pair_count++] = (struct pair){
                column->source, c,       storage->columns[column->source].offset, column->offset,
                column->size,   expected};
            made = storage->final_bytes || (expected && memset(expected, 0, bytes));
        }
    }
    return made;
}

static void comparison_free(struct comparison *comparison, bool owns_values) {
    for (size_t i = 0; owns_values && i < comparison->pair_count; i++) {
        free(comparison->pairs[i].expected);
    }
    free(comparison->pairs);
    free(comparison->differs);
}

bool appender_init(struct appender *appender, struct storage *storage, size_t lane, uint64_t ticket,
                   struct limit_reader *limits) {
    *appender = (struct appender){.next = places_of(storage, lane, 0), .cut = true, .failed = true};
    grower_init(&appender->grower, storage, lane, ticket, limits);
    appender->piece_rows = most_piece_rows(storage);
    appender->flags = malloc(appender->piece_rows);
    appender->last_flags = malloc(storage->envs);
    appender->last_breaks = malloc(storage->envs);
    if (!comparison_init(&appender->comparison, storage, appender->piece_rows)) {
        return false;
    }
    bool packing_compares = storage->compares && !compares_before_packing(storage);
    const struct pair *pair = appender->comparison.pairs;
    struct placement *placements = malloc(storage->column_count * sizeof *placements);
    size_t count = 0;
    for (size_t c = 0; placements && c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (column->in_row) {
            placements[count++] = (struct placement){
                c, column->offset, column->compressed ? sizeof(uint64_t) : column->size,
                packing_compares && column->compared ? pair++ : NULL};
        }
    }
    if (placements) {
        packing_init(&appender->packing, placements, count, storage->row_bytes);
        appender->packing.comparison = packing_compares ? &appender->comparison : NULL;
    }
    if (storage->largest_compressed) {
        appender->references =
            calloc(storage->column_count * appender->piece_rows, sizeof(uint64_t));
        appender->sources = calloc(storage->column_count, sizeof *appender->sources);
        if (!appender->references || !appender->sources ||
            !encoder_init(&appender->encoder, storage)) {
            return false;
        }
    }
    return placements && appender->flags && appender->last_flags && appender->last_breaks;
}

void appender_free(struct appender *appender) {
    packing_free(&appender->packing);
    free(appender->flags);
    free(appender->last_flags);
    comparison_free(&appender->comparison, !appender->grower.storage->final_bytes);
    free(appender->last_breaks);
    encoder_free(&appender->encoder);
    free(appender->references);
    free(appender->sources);
}

static const char *value_at(const struct addition *addition, size_t column, size_t row) {
    return source_row(&addition->sources[column], row);
}

/* Little-endian, so `value_bits` can leave out a float's sign. */
static inline void mark_nonzero(uint8_t *restrict flags, struct source source, size_t width,
                                uint64_t value_bits, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t value = 0;
        memcpy(&value, source_row(&source, i), width);
        flags[i] |= value & value_bits ? ROW_ENDS : 0;
    }
}

static void mark_ends(const struct storage *storage, const struct addition *addition, size_t first,
                      size_t count, uint8_t *flags) {
    for (size_t c = 0; c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (column->role != ROLE_END_FLAG) {
            continue;
        }
        struct source source = source_from(addition->sources[c], first);
        uint64_t bits = UINT64_MAX >> (64 - 8 * column->width + column->is_float);
        /* A constant width makes each copy one load. */
        if (column->width == 1) {
            mark_nonzero(flags, source, 1, bits, count);
        } else if (column->width == 2) {
            mark_nonzero(flags, source, 2, bits, count);
        } else if (column->width == 4) {
            mark_nonzero(flags, source, 4, bits, count);
        } else {
            mark_nonzero(flags, source, 8, bits, count);
        }
    }
}

/* The next observation of the addition's row `index`. Without an addition, `index` is an env, and
 * this is the next observation of that env's last committed row. */
static const char *next_value(const struct pair *pair, const struct addition *addition,
                              size_t index) {
    return addition ? value_at(addition, pair->later, index) : pair->expected + index * pair->size;
}

/* Whether the row's observation is the next one of its env's previous row. */
static bool continues(const struct comparison *comparison, const struct addition *addition,
                      size_t row) {
    for (size_t i = 0, envs = comparison->envs; i < comparison->pair_count; i++) {
        const struct pair *pair = &comparison->pairs[i];
        const char *said =
            row < envs ? next_value(pair, NULL, row) : next_value(pair, addition, row - envs);
        if (memcmp(said, value_at(addition, pair->earlier, row), pair->size) != 0) {
            return false;
        }
    }
    return true;
}

static inline uint8_t flags_following(uint8_t previous) {
    /* An invalid row between two episodes passes the start on. */
    uint8_t after_invalid = previous & ROW_INVALID ? ROW_CUT | (previous & ROW_STARTS) : 0;
    return previous & ROW_ENDS ? ROW_CUT | ROW_STARTS : after_invalid;
}

static bool awaits_successor(uint8_t flags) {
    return !(flags & (ROW_ENDS | ROW_INVALID));
}

/* Whether a row that should continue its env's episode does not. If there are no observations to
 * compare, it jumps only if another handle added the previous step. */
static inline bool jumps(const struct storage *storage, const struct appender *appender,
                         const struct addition *addition, const struct piece *piece, size_t index) {
    if (appender->packing.comparison) {
        return appender->comparison.differs[index];
    }
    size_t row = piece->first + index;
    return storage->compares ? !continues(&appender->comparison, addition, row)
                             : row < storage->envs && addition->author != appender->author;
}

/* Sets the flags that say how one step follows from the one before. Stored once, a row needs a
 * final if the next row does not continue it, as after a reset without an end flag or under a
 * running normaliser. This counts those finals too. */
static inline void link_step(const struct storage *storage, struct appender *appender,
                             const struct addition *addition, struct piece *piece, size_t start) {
    uint8_t *flags = appender->flags + start;
    uint8_t *previous = start ? flags - storage->envs : appender->cut ? NULL : appender->last_flags;
    for (size_t env = 0, row = piece->first + start; env < storage->envs; env++, row++) {
        uint8_t before = previous ? previous[env] : ROW_ENDS;
        uint8_t link = flags_following(before);
        uint8_t given = addition->links ? addition->links[row] : 0;
        bool invalid = flags[env] & ROW_INVALID;
        if (addition->links) {
            link = (given & LINK_EXACT ? 0 : link & ROW_CUT) |
                   (given & (ROW_CUT | ROW_STARTS | ROW_JUMPS));
        }
        if (!link && !invalid && awaits_successor(before) && !(given & LINK_CHECKED) &&
            jumps(storage, appender, addition, piece, start + env)) {
            link = ROW_CUT | ROW_STARTS | ROW_JUMPS;
        }
        if (storage->final_bytes) {
            bool breaks = (link || invalid) && awaits_successor(before) && !(given & LINK_NO_NEXT);
            if (!start) {
                piece->late_breaks += appender->last_breaks[env] = breaks;
            } else if (breaks) {
                previous[env] |= ROW_BREAKS;
                piece->breaks++;
                piece->finals++;
            }
            piece->finals += has_final_obs(flags[env]);
        }
        flags[env] |= link;
    }
    appender->cut = false;
}

/* What `link_step` does for rows that have no links and have been compared, without a branch. */
static inline void link_compared(uint8_t *restrict flags, const uint8_t *restrict previous,
                                 const uint8_t *restrict differs, size_t envs) {
    for (size_t env = 0; env < envs; env++) {
        bool jumped = differs[env] & awaits_successor(previous[env] | (flags[env] & ROW_INVALID));
        flags[env] |= flags_following(previous[env]) | jumped * (ROW_CUT | ROW_STARTS | ROW_JUMPS);
    }
}

/* What `link_step` does for rows whose links say everything, as a snapshot's do. False if some
 * do not. */
static bool link_as_given(uint8_t *restrict flags, const uint8_t *restrict links, size_t count) {
    uint8_t in_all = UINT8_MAX;
    for (size_t i = 0; i < count; i++) {
        in_all &= links[i];
    }
    bool complete = in_all & LINK_EXACT && in_all & LINK_CHECKED;
    for (size_t i = 0; complete && i < count; i++) {
        flags[i] |= links[i] & (ROW_CUT | ROW_STARTS | ROW_JUMPS);
    }
    return complete;
}

static void link_piece(const struct storage *storage, struct appender *appender,
                       const struct addition *addition, struct piece *piece) {
    if (addition->links && !storage->final_bytes &&
        link_as_given(appender->flags, addition->links + piece->first, piece->count)) {
        appender->cut = false;
        return;
    }
    for (size_t start = 0; start < piece->count; start += storage->envs) {
        if (appender->packing.comparison && !addition->links && !appender->cut) {
            uint8_t *flags = appender->flags + start;
            link_compared(flags, start ? flags - storage->envs : appender->last_flags,
                          appender->comparison.differs + start, storage->envs);
        } else {
            link_step(storage, appender, addition, piece, start);
        }
    }
}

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

/* Points the comparison at a `struct pending`. Stored once, the next observations that the
 * following step is compared with lie there, in the arena. */
static void expect_pending(struct comparison *comparison, struct pending *pending) {
    char *values = pending->values;
    for (size_t i = 0; i < comparison->pair_count; i++) {
        comparison->pairs[i].expected = values;
        values += comparison->envs * comparison->pairs[i].size;
    }
}

/* Keeps the next observations of the piece's last step, for comparing with the following step. Call
 * it before the piece is committed. */
static void remember_last_step(const struct storage *storage, struct comparison *comparison,
                               const struct addition *addition, const struct piece *piece) {
    struct pending *pending = NULL;
    if (storage->final_bytes) {
        struct row start = piece->start;
        bool first_in_use =
            load_relaxed(&pending_at(storage, start.lane, 0)->end) == start.position;
        expect_pending(comparison, pending = pending_at(storage, start.lane, first_in_use));
        store_release(&pending->end, 0); /* [pending] */
        fence_release();                 /* [pending] */
        fence_for_large_values(storage);
        CRASH_POINT("append.pending_open");
    }
    for (size_t i = 0; i < comparison->pair_count; i++) {
        const struct pair *pair = &comparison->pairs[i];
        copy_strided(pair->expected, (ptrdiff_t)pair->size,
                     next_value(pair, addition, piece->first + piece->count - comparison->envs),
                     addition->sources[pair->later].stride, pair->size, comparison->envs);
    }
    if (pending) {
        store_release(&pending->end, piece->start.position + piece->count); /* [pending] */
    }
}

static uint64_t *references_of(const struct appender *appender, size_t column) {
    return appender->references + column * appender->piece_rows;
}

static bool write_final_obs(struct storage *storage, struct appender *appender,
                            const struct addition *addition, size_t index, struct row row) {
    const struct pair *pairs = appender->comparison.pairs; /* all of them are stored once */
    const struct pair *end = pairs + appender->comparison.pair_count;
    for (const struct pair *pair = pairs; storage->largest_compressed && pair < end; pair++) {
        const struct column *column = &storage->columns[pair->later];
        if (column->compressed && !encode_value(&appender->encoder, storage, &appender->grower,
                                                column, row, next_value(pair, addition, index),
                                                references_of(appender, pair->later))) {
            return false;
        }
    }
    struct log_place place;
    if (!log_open(storage, &appender->grower, row, storage->final_bytes, &place)) {
        return false;
    }
    uint64_t offset = log_append(storage, &place, storage->final_bytes);
    store_relaxed(final_offset_of(storage, row), offset);
    CRASH_POINT("append.final_owned");
    fence_for_large_values(storage);
    for (const struct pair *pair = pairs; pair < end; pair++) {
        const struct column *column = &storage->columns[pair->later];
        char *to = storage->log + offset + column->offset;
        if (column->compressed) {
            memcpy(to, references_of(appender, pair->later), sizeof(uint64_t));
        } else {
            copy_one(to, next_value(pair, addition, index), column->size);
        }
    }
    log_close(storage, &place);
    return true;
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

static void count_breaks(struct lane *lane, size_t breaks) {
    store_release(&lane->breaks, load_relaxed(&lane->breaks) + breaks); /* [breaks] */
}

/* Gives finals to those rows of the lane's last step that await a successor and are true in `envs`,
 * or to all if that is NULL. The rows are committed, so each gets its flag only once its final is
 * whole. Their block is locked meanwhile, and if it has been taken they need no finals. */
static bool write_late_final_obs(struct storage *storage, struct appender *appender,
                                 const uint8_t *envs) {
    struct row step = step_before(storage, appender->next.indexed.row);
    struct places places = places_of(storage, step.lane, step.position);
    if (!resume_blocks(storage, appender->grower.taker.ticket, &places)) {
        return true;
    }
    size_t env = 0, breaks = 0;
    for (; env < storage->envs; env++) {
        struct row row = row_plus(storage, step, env);
        uint8_t flags = flags_at(storage, row.cell);
        if ((envs && !envs[env]) || !awaits_successor(flags) || flags & ROW_BREAKS) {
            continue;
        }
        if (!write_final_obs(storage, appender, NULL, env, row)) {
            break;
        }
        CRASH_POINT("append.late_final_written");
        __atomic_fetch_or(&storage->flags[row.cell], ROW_BREAKS, __ATOMIC_RELEASE); /* [break] */
        breaks++;
    }
    count_breaks(&storage->lanes[step.lane], breaks);
    unlock_blocks(storage, &places);
    return env == storage->envs;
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

/* Nothing will follow from the last step, which may be a dead writer's. Stored once, its pending
 * next values become finals. */
static bool settle_last_step(struct storage *storage, struct appender *appender,
                             const uint8_t *envs) {
    struct row next = appender->next.indexed.row;
    struct pending *pending = pending_of(storage, next.lane, next.position);
    if (!pending) {
        return true;
    }
    expect_pending(&appender->comparison, pending);
    if (!write_late_final_obs(storage, appender, envs)) {
        return false;
    }
    /* A dead writer may have left the spare one with an end that the lane has yet to reach. */
    bool first_in_use = pending == pending_at(storage, next.lane, 0);
    store_relaxed(&pending_at(storage, next.lane, first_in_use)->end, 0);
    store_release(&pending->end, 0); /* [pending] */
    /* The guard has passed these rows already, and would scan their new finals only when a later
     * step comes. None may come, so they are scanned here. */
    if (guard_is_on(storage->findings)) {
        scan_last_step(storage, step_before(storage, next));
    }
    signal_nudge(&storage->control[DATA_SIGNAL]);
    return true;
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
    if (!seek(storage, appender) || (appender->cut && !settle_last_step(storage, appender, NULL))) {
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
