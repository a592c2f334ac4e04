#include "links.h"

#include <string.h>

/* Little-endian, so `value_bits` can leave out a float's sign. */
static inline void mark_nonzero(uint8_t *restrict flags, struct source source, size_t width,
                                uint64_t value_bits, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t value = 0;
        memcpy(&value, source_row(&source, i), width);
        flags[i] |= value & value_bits ? ROW_ENDS : 0;
    }
}

void mark_ends(const struct storage *storage, const struct addition *addition, size_t first,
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

void link_piece(const struct storage *storage, struct appender *appender,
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
