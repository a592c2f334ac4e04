#include "append.h"

#include "../futex.h"
#include "../kernels/copy.h"
#include "blocks.h"
#include "finals.h"
#include "row_scan.h"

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

size_t most_piece_rows(const struct store *store) {
    /* A quarter of a fixed lane at most, so that readers never find it empty. */
    size_t most = is_pooled(store) ? store->block_rows : store->lane_rows / 4;
    if (store->largest_compressed) { /* nor may its values push each other out of the log */
        most = MIN(most, store->log_block_bytes / store->plain_row_bytes);
    }
    return MAX(MIN(most, MOST_PIECE_ROWS) / store->envs, 1) * store->envs;
}

/* Stored once, the links decide how many finals a piece needs, so they come before its rows. A
 * compressed value is not in its row. */
static bool compares_before_packing(const struct store *store) {
    return store->final_bytes || store->largest_compressed;
}

bool is_only_packed(const struct store *store, size_t column) {
    for (size_t c = 0; compares_before_packing(store) && c < store->column_count; c++) {
        if (store->columns[c].compared && (c == column || store->columns[c].source == column)) {
            return false;
        }
    }
    const struct column *own = &store->columns[column];
    return own->in_row && !own->compressed && own->role != ROLE_END_FLAG;
}

static bool comparison_init(struct comparison *comparison, const struct store *store, size_t rows) {
    *comparison = (struct comparison){malloc(store->column_count * sizeof(struct pair)), 0,
                                      store->envs, malloc(rows)};
    bool made = comparison->pairs && comparison->differs;
    for (size_t c = 0; made && c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        if (column->compared) {
            size_t bytes = (store->envs * column->size / CACHE_LINE + 1) * CACHE_LINE;
            char *expected = aligned_alloc(CACHE_LINE, bytes);
            comparison->pairs[comparison->pair_count++] = (struct pair){
                column->source, c,       store->columns[column->source].offset, column->offset,
                column->size,   expected};
            made = expected && memset(expected, 0, bytes);
        }
    }
    return made;
}

static void comparison_free(struct comparison *comparison) {
    for (size_t i = 0; i < comparison->pair_count; i++) {
        free(comparison->pairs[i].expected);
    }
    free(comparison->pairs);
    free(comparison->differs);
}

bool appender_init(struct appender *appender, struct store *store, size_t lane, uint64_t ticket,
                   struct limit_reader *limits) {
    *appender = (struct appender){.next = locate(store, lane, 0), .cut = true};
    grower_init(&appender->grower, store, lane, ticket, limits);
    appender->piece_rows = most_piece_rows(store);
    appender->flags = malloc(appender->piece_rows);
    appender->last_flags = malloc(store->envs);
    appender->last_breaks = malloc(store->envs);
    if (!comparison_init(&appender->comparison, store, appender->piece_rows)) {
        return false;
    }
    bool packing_compares = store->compares && !compares_before_packing(store);
    const struct pair *pair = appender->comparison.pairs;
    struct placement *placements = malloc(store->column_count * sizeof *placements);
    size_t count = 0;
    for (size_t c = 0; placements && c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        if (column->in_row) {
            placements[count++] = (struct placement){
                c, column->offset, column->compressed ? sizeof(uint64_t) : column->size,
                packing_compares && column->compared ? pair++ : NULL};
        }
    }
    if (placements) {
        packing_init(&appender->packing, placements, count, store->row_bytes);
        appender->packing.comparison = packing_compares ? &appender->comparison : NULL;
    }
    if (store->largest_compressed) {
        appender->references = calloc(store->column_count * appender->piece_rows, sizeof(uint64_t));
        appender->sources = calloc(store->column_count, sizeof *appender->sources);
        if (!appender->references || !appender->sources ||
            !encoder_init(&appender->encoder, store)) {
            return false;
        }
    }
    return placements && appender->flags && appender->last_flags && appender->last_breaks;
}

void appender_free(struct appender *appender) {
    packing_free(&appender->packing);
    free(appender->flags);
    free(appender->last_flags);
    comparison_free(&appender->comparison);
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

static void mark_ends(const struct store *store, const struct addition *addition, size_t first,
                      size_t count, uint8_t *flags) {
    for (size_t c = 0; c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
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

/* What the addition's row `index` or, without an addition, that env's last row said would follow.
 */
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

/* For a row whose env's last row awaits it. With nothing to compare, only another author tells. */
static inline bool jumps(const struct store *store, const struct appender *appender,
                         const struct addition *addition, const struct piece *piece, size_t index) {
    if (appender->packing.comparison) {
        return appender->comparison.differs[index];
    }
    size_t row = piece->first + index;
    return store->compares ? !continues(&appender->comparison, addition, row)
                           : row < store->envs && addition->author != appender->author;
}

/* Flags how one step follows from the one before. Stored once, a row that nothing follows from,
 * as after a reset without an end flag or under a running normaliser, must keep a final. */
static inline void link_step(const struct store *store, struct appender *appender,
                             const struct addition *addition, struct piece *piece, size_t start) {
    uint8_t *flags = appender->flags + start;
    uint8_t *previous = start ? flags - store->envs : appender->cut ? NULL : appender->last_flags;
    for (size_t env = 0, row = piece->first + start; env < store->envs; env++, row++) {
        uint8_t before = previous ? previous[env] : ROW_ENDS;
        uint8_t link = flags_following(before);
        uint8_t given = addition->links ? addition->links[row] : 0;
        bool invalid = flags[env] & ROW_INVALID;
        if (addition->links) {
            link = (given & LINK_EXACT ? 0 : link & ROW_CUT) |
                   (given & (ROW_CUT | ROW_STARTS | ROW_JUMPS));
        }
        if (!link && !invalid && awaits_successor(before) && !(given & LINK_CHECKED) &&
            jumps(store, appender, addition, piece, start + env)) {
            link = ROW_CUT | ROW_STARTS | ROW_JUMPS;
        }
        if (store->final_bytes) {
            bool breaks = (link || invalid) && awaits_successor(before) && !(given & LINK_NO_NEXT);
            if (!start) {
                piece->late_breaks += appender->last_breaks[env] = breaks;
            } else if (breaks) {
                previous[env] |= ROW_BREAKS;
                piece->breaks++;
                piece->finals++;
            }
            piece->finals += has_final(flags[env]);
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

/* Links the piece's steps, and shortens it to those whose finals fill half their room. */
static void link_piece(const struct store *store, struct appender *appender,
                       const struct addition *addition, struct piece *piece) {
    for (size_t start = 0; start < piece->count; start += store->envs) {
        if (start && store->final_capacity &&
            piece->finals + piece->late_breaks + store->envs > store->final_capacity / 2) {
            piece->count = start;
            break;
        }
        if (appender->packing.comparison && !addition->links && !appender->cut) {
            uint8_t *flags = appender->flags + start;
            link_compared(flags, start ? flags - store->envs : appender->last_flags,
                          appender->comparison.differs + start, store->envs);
        } else {
            link_step(store, appender, addition, piece, start);
        }
    }
}

/* Works out the piece's flags, but for links that wait for packing to compare the rows. */
static void flag_piece(const struct store *store, struct appender *appender,
                       const struct addition *addition, struct piece *piece) {
    uint8_t *flags = appender->flags;
    memset(flags, 0, piece->count);
    for (size_t i = 0; addition->valid && i < piece->count; i++) {
        flags[i] = addition->valid[piece->first + i] ? 0 : ROW_INVALID;
    }
    if (store->episodic) {
        mark_ends(store, addition, piece->first, piece->count, flags);
        if (appender->packing.comparison) {
            memset(appender->comparison.differs, 0, piece->count);
        } else {
            link_piece(store, appender, addition, piece);
        }
    }
    for (size_t i = 0; addition->valid && i < piece->count; i++) {
        piece->invalid += flags[i] & ROW_INVALID;
    }
}

static void claim_in_lane(struct store *store, struct span held, const struct piece *piece) {
    size_t index = piece->start.lane;
    struct lane *lane = &store->lanes[index];
    uint64_t claimed = piece->start.position + piece->count;
    uint64_t keep_from = finals_floor(store, index, held, piece->finals + piece->late_breaks);
    if (keep_from && keep_from + store->lane_rows > claimed) {
        claimed = keep_from + store->lane_rows;
        store_relaxed(&lane->finals_floor, keep_from);
    }
    uint64_t end = MIN(oldest_after(claimed, store->lane_rows), load_relaxed(&lane->invalid_end));
    lane_claim(lane, claimed, count_invalid(store, index, held.oldest, end));
}

static void remember_last_step(const struct comparison *comparison,
                               const struct addition *addition) {
    for (size_t i = 0; i < comparison->pair_count; i++) {
        const struct pair *pair = &comparison->pairs[i];
        copy_strided(pair->expected, (ptrdiff_t)pair->size,
                     next_value(pair, addition, addition->count - comparison->envs),
                     addition->sources[pair->later].stride, pair->size, comparison->envs);
    }
}

static uint64_t *references_of(const struct appender *appender, size_t column) {
    return appender->references + column * appender->piece_rows;
}

static bool write_final(struct store *store, struct appender *appender,
                        const struct addition *addition, size_t index, struct row row) {
    const struct pair *pairs = appender->comparison.pairs; /* all of them are stored once */
    const struct pair *end = pairs + appender->comparison.pair_count;
    for (const struct pair *pair = pairs; store->largest_compressed && pair < end; pair++) {
        const struct column *column = &store->columns[pair->later];
        if (column->compressed && !encode_value(&appender->encoder, store, &appender->grower,
                                                column, row, next_value(pair, addition, index),
                                                references_of(appender, pair->later))) {
            return false;
        }
    }
    char *final = final_take(store, &appender->grower, row);
    for (const struct pair *pair = pairs; final && pair < end; pair++) {
        const struct column *column = &store->columns[pair->later];
        if (column->compressed) {
            memcpy(final + column->offset, references_of(appender, pair->later), sizeof(uint64_t));
        } else {
            copy_one(final + column->offset, next_value(pair, addition, index), column->size);
        }
    }
    if (final) {
        final_written(store, row);
    }
    return final;
}

/* Puts the piece's compressed values into the log, and returns the sources of its rows. */
static const struct source *encode_piece(struct store *store, struct appender *appender,
                                         const struct addition *addition,
                                         const struct piece *piece) {
    for (size_t c = 0; c < store->column_count; c++) {
        appender->sources[c] =
            store->columns[c].compressed
                ? (struct source){(const char *)references_of(appender, c), sizeof(uint64_t)}
                : (struct source){value_at(addition, c, piece->first), addition->sources[c].stride};
    }
    for (size_t i = 0; i < piece->count; i++) {
        for (size_t c = 0; c < store->column_count; c++) {
            const struct column *column = &store->columns[c];
            if (column->compressed && column->in_row &&
                !encode_value(&appender->encoder, store, &appender->grower, column,
                              row_plus(store, piece->start, i),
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

/* These rows are committed, so each gets its flag only once its final is whole. Their block is
 * locked meanwhile, and if it has been taken they need no finals. */
static bool write_late_finals(struct store *store, struct appender *appender,
                              const struct addition *addition, const struct piece *piece) {
    struct row step = step_before(store, piece->start);
    if (is_pooled(store) && !block_resume(store, appender->grower.taker.ticket, step)) {
        return true;
    }
    size_t env = 0;
    for (; env < store->envs; env++) {
        if (!appender->last_breaks[env]) {
            continue;
        }
        struct row row = row_plus(store, step, env);
        if (!write_final(store, appender, piece->first ? addition : NULL,
                         (piece->first ? piece->first - store->envs : 0) + env, row)) {
            break;
        }
        CRASH_POINT("append.late_final_written");
        __atomic_fetch_or(&store->flags[row.cell], ROW_BREAKS, __ATOMIC_RELEASE); /* [break] */
    }
    count_breaks(&store->lanes[step.lane], piece->late_breaks);
    if (is_pooled(store)) {
        block_unlock(store, step);
    }
    return env == store->envs;
}

/* Makes room for the piece, and settles the step before it. A pooled piece's block stays locked. */
static bool open_piece(struct store *store, struct appender *appender,
                       const struct addition *addition, struct span held, struct piece *piece) {
    if (!is_pooled(store)) {
        claim_in_lane(store, held, piece);
    }
    if (piece->late_breaks && !write_late_finals(store, appender, addition, piece)) {
        return false;
    }
    return !is_pooled(store) || !piece->count ||
           block_hold(store, &appender->grower.taker, &piece->start);
}

static bool write_piece(struct store *store, struct appender *appender,
                        const struct addition *addition, struct piece *piece) {
    size_t cell = piece->start.cell;
    const struct source *sources = addition->sources;
    if (store->largest_compressed && !(sources = encode_piece(store, appender, addition, piece))) {
        return false;
    }
    fence_for_large_values(store);
    pack_rows(&appender->packing, sources, addition->castings,
              store->largest_compressed ? 0 : piece->first, piece->count, row_at(store, cell));
    if (appender->packing.comparison) {
        link_piece(store, appender, addition, piece);
    }
    copy_one((char *)store->flags + cell, (const char *)appender->flags, piece->count);
    for (size_t i = 0; store->first_priorities && i < piece->count; i++) {
        float given = addition->priorities ? addition->priorities[piece->first + i] : -1.0f;
        store->first_priorities[cell + i] =
            addition->links || !addition->priorities ? given : fabsf(given);
    }
    for (size_t i = 0; piece->finals && i < piece->count; i++) {
        uint8_t flags = appender->flags[i];
        if (has_final(flags) && !write_final(store, appender, addition, piece->first + i,
                                             row_plus(store, piece->start, i))) {
            return false;
        }
    }
    if (piece->breaks) {
        count_breaks(&store->lanes[piece->start.lane], piece->breaks);
    }
    return true;
}

/* Reads the lane's span, and moves the appender to its end. */
static bool seek(const struct store *store, struct appender *appender, struct span *held) {
    size_t lane = appender->next.lane;
    if (!lane_span(&store->lanes[lane], store->lane_rows, held)) {
        return false;
    }
    if (held->end != appender->next.position) {
        if (held->end % store->envs) {
            return false;
        }
        appender->next = locate(store, lane, held->end);
        appender->cut = true;
    }
    return true;
}

enum outcome append_rows(struct store *store, struct appender *appender,
                         const struct addition *addition) {
    struct lane *lane = &store->lanes[appender->next.lane];
    for (size_t first = 0; first < addition->count;) {
        struct span held;
        if (!seek(store, appender, &held)) {
            return CORRUPT;
        }
        struct piece piece = {.first = first, .start = appender->next};
        piece.count = MIN(MIN(addition->count - first, appender->piece_rows),
                          contiguous_rows(store, piece.start));
        flag_piece(store, appender, addition, &piece);
        CRASH_POINT("append.planned");
        if (!open_piece(store, appender, addition, held, &piece)) {
            return CORRUPT;
        }
        CRASH_POINT("append.claimed");
        bool written = write_piece(store, appender, addition, &piece);
        CRASH_POINT("append.written");
        if (written) {
            lane_commit(lane, piece.start.position + piece.count, piece.invalid);
        }
        CRASH_POINT("append.committed");
        if (is_pooled(store)) {
            block_unlock(store, piece.start);
        }
        if (!written) {
            return CORRUPT;
        }
        if (store->episodic) {
            copy_one((char *)appender->last_flags,
                     (const char *)appender->flags + piece.count - store->envs, store->envs);
        }
        first += piece.count;
        appender->next = row_plus(store, piece.start, piece.count);
    }
    if (addition->count) {
        appender->author = addition->author;
        if (compares_before_packing(store)) {
            remember_last_step(&appender->comparison, addition);
        }
    }
    signal_nudge(&store->control[DATA_SIGNAL]);
    return DONE;
}

enum outcome append_break(struct store *store, struct appender *appender,
                          const uint8_t *with_next) {
    struct span held;
    if (!seek(store, appender, &held)) {
        return CORRUPT;
    }
    if (store->final_bytes && !appender->cut) {
        struct piece piece = {.start = appender->next};
        struct row step = step_before(store, piece.start);
        for (size_t env = 0; env < store->envs; env++) {
            piece.late_breaks += appender->last_breaks[env] =
                awaits_successor(appender->last_flags[env]) && (!with_next || with_next[env]);
        }
        if (!open_piece(store, appender, NULL, held, &piece)) {
            return CORRUPT;
        }
        /* The guard has passed these rows, and no successor may come to send it back. */
        if (findings_wanted(store->findings)) {
            scan_last_step(store, step);
        }
        signal_nudge(&store->control[DATA_SIGNAL]);
    }
    appender->cut = true;
    return DONE;
}
