/* The flags that say where episodes end, and how each row follows from its env's previous row. */
#pragma once

#include "appender.h"

/* A row's "link" is a byte that says how the row follows from its env's previous row. Restored and
 * exported rows bring their links, and an ordinary add works them out. A link has ROW_CUT,
 * ROW_STARTS and ROW_JUMPS, and may have the bits below. */
#define LINK_CHECKED 16 /* skip the continuity check: the flags already have its result */
#define LINK_NO_NEXT 32 /* the env's previous row has no next observation, so it gets no final */
#define LINK_EXACT 128  /* the previous row's flags do not cut this row; its link or a jump may */

static inline bool awaits_successor(uint8_t flags) {
    return !(flags & (ROW_ENDS | ROW_INVALID));
}

/* Sets ROW_ENDS in `flags` for those of the addition's rows, from `first` on, that end an episode.
 */
void mark_ends(const struct storage *storage, const struct addition *addition, size_t first,
               size_t count, uint8_t *flags);

/* Adds the links to the appender's flags, once the ends are marked. Stored once, it also counts the
 * finals that the piece needs. */
void link_piece(const struct storage *storage, struct appender *appender,
                const struct addition *addition, struct piece *piece);
