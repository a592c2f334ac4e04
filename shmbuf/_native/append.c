#include "append.h"

#include "copy.h"
#include "futex.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MOST_PIECE_ROWS 4096
/* No memcpy uses streaming stores for so little. */
#define PLAINLY_COPIED_BYTES 4096

/* The part of an addition that is claimed, written and committed in one go. It never wraps. */
struct piece {
    size_t first, count; /* in the addition */
    uint64_t position;
    size_t cell, invalid, ends;
};

bool appender_init(struct appender *appender, const struct store *store, size_t lane) {
    /* A quarter of the lane at most, so that readers never find it empty. */
    size_t steps = MIN(store->capacity / 4, MOST_PIECE_ROWS) / store->envs;
    *appender = (struct appender){.lane = lane, .cell = lane * store->capacity, .cut = true};
    appender->piece_rows = MAX(steps, 1) * store->envs;
    appender->flags = malloc(appender->piece_rows);
    appender->last_next = malloc(store->envs * store->final_bytes + 1);
    return appender->flags && appender->last_next && packing_init(&appender->packing, store);
}

void appender_free(struct appender *appender) {
    packing_free(&appender->packing);
    free(appender->flags);
    free(appender->last_next);
}

static const char *value_at(const struct addition *addition, size_t column, size_t row) {
    return source_row(&addition->sources[column], row);
}

static void mark_ends(const struct store *store, const struct addition *addition, size_t first,
                      size_t count, uint8_t *flags) {
    for (size_t c = 0; c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        if (column->role != ROLE_END_FLAG) {
            continue;
        }
        /* The top byte of a float is zero but for its sign when the float is. */
        uint8_t top_mask = column->is_float ? 0x7f : 0xff;
        for (size_t i = 0; i < count; i++) {
            const uint8_t *bytes = (const uint8_t *)value_at(addition, c, first + i);
            uint8_t any = bytes[column->width - 1] & top_mask;
            for (size_t b = 0; b + 1 < column->width; b++) {
                any |= bytes[b];
            }
            flags[i] |= any ? ROW_ENDS : 0;
        }
    }
}

/* Storing once is right only where a row's observation is the last row's next one. An env that was
 * reset without an end flag breaks that, and is treated as a break in time. */
static bool continues(const struct store *store, const struct appender *appender,
                      const struct addition *addition, size_t row) {
    for (size_t c = 0; c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        if (column->in_row) {
            continue;
        }
        const char *said = row < store->envs
                               ? appender->last_next + row * store->final_bytes + column->offset
                               : value_at(addition, c, row - store->envs);
        if (memcmp(said, value_at(addition, column->source, row), column->size) != 0) {
            return false;
        }
    }
    return true;
}

static uint8_t flags_following(uint8_t previous) {
    if (previous & ROW_ENDS) {
        return ROW_CUT | ROW_STARTS;
    }
    /* An invalid row between two episodes passes the start on. */
    return previous & ROW_INVALID ? ROW_CUT | (previous & ROW_STARTS) : 0;
}

static void link_step(const struct store *store, struct appender *appender,
                      const struct addition *addition, const struct piece *piece, size_t start) {
    uint8_t *flags = appender->flags + start;
    const uint8_t *previous = start
                                  ? flags - store->envs
                                  : store->flags + cell_before(store, appender->lane, piece->cell);
    for (size_t env = 0; env < store->envs; env++) {
        /* Atomic, since a reader may be marking the last step's row as reported. */
        uint8_t before = __atomic_load_n(&previous[env], __ATOMIC_RELAXED);
        uint8_t link = flags_following(appender->cut ? ROW_ENDS : before);
        if (!link && store->final_bytes && !(flags[env] & ROW_INVALID) &&
            !continues(store, appender, addition, piece->first + start + env)) {
            link = ROW_CUT | ROW_STARTS;
        }
        flags[env] |= link;
    }
    appender->cut = false;
}

static bool has_final(uint8_t flags) {
    return (flags & (ROW_ENDS | ROW_INVALID)) == ROW_ENDS;
}

/* Works out the piece's flags, and shortens it to the steps whose finals fill half their room. */
static void flag_piece(const struct store *store, struct appender *appender,
                       const struct addition *addition, struct piece *piece) {
    uint8_t *flags = appender->flags;
    memset(flags, 0, piece->count);
    for (size_t i = 0; addition->valid && i < piece->count; i++) {
        flags[i] = addition->valid[piece->first + i] ? 0 : ROW_INVALID;
    }
    if (store->episodic) {
        mark_ends(store, addition, piece->first, piece->count, flags);
        for (size_t start = 0; start < piece->count; start += store->envs) {
            if (start && store->final_bytes &&
                piece->ends + store->envs > store->final_capacity / 2) {
                piece->count = start;
                break;
            }
            link_step(store, appender, addition, piece, start);
            for (size_t env = 0; store->final_bytes && env < store->envs; env++) {
                piece->ends += has_final(flags[start + env]);
            }
        }
    }
    for (size_t i = 0; addition->valid && i < piece->count; i++) {
        piece->invalid += flags[i] & ROW_INVALID;
    }
}

/* The oldest position that can stay once the next `count` finals are reused. Rows go with their
 * finals, and all older rows too: dropping only the ends of episodes would bias every sample. */
static uint64_t oldest_keeping_its_final(const struct store *store, size_t lane, struct span held,
                                         size_t count) {
    uint64_t oldest = 0, next = load_relaxed(&store->lanes[lane].next_final);
    for (size_t i = 0; i < count; i++) {
        size_t slot = (next % store->final_capacity + i) % store->final_capacity;
        uint64_t owner = load_relaxed(&store->final_owners[lane * store->final_capacity + slot]);
        size_t cell = cell_of(store, lane, owner);
        /* A dead writer may have named an owner that it never committed. */
        if (owner >= held.oldest && owner < held.end && has_final(flags_at(store, cell)) &&
            store->final_slots[cell] == slot) {
            oldest = MAX(oldest, (owner / store->envs + 1) * store->envs);
        }
    }
    return oldest;
}

static void claim_piece(struct store *store, size_t lane_index, struct span held,
                        const struct piece *piece) {
    struct lane *lane = &store->lanes[lane_index];
    uint64_t claimed = piece->position + piece->count, invalid = 0;
    uint64_t keep_from = oldest_keeping_its_final(store, lane_index, held, piece->ends);
    if (keep_from) {
        claimed = MAX(claimed, keep_from + store->capacity);
    }
    uint64_t end = MIN(oldest_after(claimed, store->capacity), load_relaxed(&lane->invalid_end));
    for (uint64_t position = held.oldest; position < end; position++) {
        invalid += flags_at(store, cell_of(store, lane_index, position)) & ROW_INVALID;
    }
    lane_claim(lane, claimed, invalid);
}

static void pack_finals(const struct store *store, const struct addition *addition, size_t first,
                        size_t count, char *to) {
    for (size_t c = 0; c < store->column_count; c++) {
        const struct column *column = &store->columns[c];
        if (!column->in_row) {
            copy_strided(to + column->offset, (ptrdiff_t)store->final_bytes,
                         value_at(addition, c, first), addition->sources[c].stride, column->size,
                         count);
        }
    }
}

static void write_finals(struct store *store, const struct appender *appender,
                         const struct addition *addition, const struct piece *piece) {
    struct lane *lane = &store->lanes[appender->lane];
    size_t slot = load_relaxed(&lane->next_final) % store->final_capacity;
    for (size_t i = 0; i < piece->count; i++) {
        if (has_final(appender->flags[i])) {
            size_t final = appender->lane * store->final_capacity + slot;
            store_relaxed(&store->final_owners[final], piece->position + i);
            store->final_slots[piece->cell + i] = (uint32_t)slot;
            CRASH_POINT("append.final_owned");
            pack_finals(store, addition, piece->first + i, 1,
                        store->finals + final * store->final_bytes);
            slot = (slot + 1) % store->final_capacity;
        }
    }
    store_relaxed(&lane->next_final, slot);
}

static void write_piece(struct store *store, const struct appender *appender,
                        const struct addition *addition, const struct piece *piece) {
    if (MAX(store->row_bytes, store->final_bytes) > PLAINLY_COPIED_BYTES) {
        atomic_thread_fence(memory_order_seq_cst); /* [claim], as memcpy may stream large values */
    }
    pack_rows(&appender->packing, addition->sources, piece->first, piece->count,
              row_at(store, piece->cell));
    copy_one((char *)store->flags + piece->cell, (const char *)appender->flags, piece->count);
    for (size_t i = 0; store->first_priorities && i < piece->count; i++) {
        store->first_priorities[piece->cell + i] =
            addition->priorities ? fabsf(addition->priorities[piece->first + i]) : -1.0f;
    }
    if (piece->ends) {
        write_finals(store, appender, addition, piece);
    }
}

static bool seek(const struct store *store, struct appender *appender, uint64_t position) {
    if (position == appender->position && appender->cell < (appender->lane + 1) * store->capacity) {
        return true;
    }
    if (position % store->envs) {
        return false;
    }
    appender->position = position;
    appender->cell = cell_of(store, appender->lane, position);
    return true;
}

enum outcome append_rows(struct store *store, struct appender *appender,
                         const struct addition *addition) {
    struct lane *lane = &store->lanes[appender->lane];
    for (size_t first = 0; first < addition->count;) {
        struct span held;
        if (!lane_span(lane, store->capacity, &held) || !seek(store, appender, held.end)) {
            return CORRUPT;
        }
        struct piece piece = {.first = first, .position = held.end, .cell = appender->cell};
        piece.count = MIN(MIN(addition->count - first, appender->piece_rows),
                          (appender->lane + 1) * store->capacity - piece.cell);
        flag_piece(store, appender, addition, &piece);
        CRASH_POINT("append.planned");
        claim_piece(store, appender->lane, held, &piece);
        CRASH_POINT("append.claimed");
        write_piece(store, appender, addition, &piece);
        CRASH_POINT("append.written");
        lane_commit(lane, piece.position + piece.count, piece.invalid);
        CRASH_POINT("append.committed");
        first += piece.count;
        appender->position += piece.count;
        appender->cell += piece.count;
    }
    if (store->final_bytes && addition->count) {
        pack_finals(store, addition, addition->count - store->envs, store->envs,
                    appender->last_next);
    }
    signal_nudge(&store->control[DATA_SIGNAL]);
    return DONE;
}
