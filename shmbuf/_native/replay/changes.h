/* What a checkpoint saves of rows that are on disk already: their leaves, updates and verdicts. */
#pragma once

#include "change_marks.h"

/* How far one checkpoint has come through the cells. */
struct changes_pass {
    bool everything;   /* also what earlier checkpoints have saved */
    size_t cell, stop; /* the cells in between have lost their mark, and are still to be read */
};

/* Writes the next changes, as docs/formats.md describes them, and counts their bytes in `used`.
 * UNFINISHED if it must be called again, and NO_ROOM if not even one row fits. */
enum outcome changes_take(const struct storage *storage, struct changes_pass *pass, char *to,
                          size_t size, size_t *used);

/* Puts changes back, in an arena that has no other peer yet. It passes over the rows that are not
 * held, and the leaves that are beyond their lane's `synced` and `leaves_end`. False if the bytes
 * make no sense. */
bool changes_apply(struct storage *storage, const char *from, size_t size);
