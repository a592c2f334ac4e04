/* Write-back: new values for the mutable fields of rows that were already added.
 *
 * An updater may be stopped at any point, and wake when its row's cell has long held another row.
 * So it never writes to the row. The new values lie beside it, in a record stamped with the row's
 * id, and a reader takes them only under that stamp.
 *
 * Each cell has a state word, which changes with every step of an update. The updater builds the
 * whole record in a journal of its own, swaps the state to name that journal, copies the record to
 * the cell, and moves the state on. A reader takes the record from wherever the state says, and
 * reads again if the state has changed. So the swap is the update: nobody waits for the copy, and
 * anyone can finish it for the dead. tests/model/updates.pml checks this. */
#pragma once

#include "../effort.h"
#include "locate.h"

#define MOST_JOURNALS 64

struct update_progress {
    size_t next; /* the first id that is still to do */
    size_t late; /* rows that are gone, or that a stopped updater holds */
};

/* `values` has a contiguous array for each column to change, and otherwise NULL. A negative id is
 * passed over. STARVED if live peers hold every journal. UNFINISHED if other updates of a row kept
 * coming first: call it again with the same `progress`. */
enum outcome updates_write(struct storage *storage, const int64_t *ids, size_t count,
                           const char *const *values, struct update_progress *progress,
                           struct effort *effort);

/* Finishes what dead updaters have begun, and frees their journals. */
void updates_recover(struct storage *storage);

/* Lists the cells whose updates may still be written to, and so must keep their memory. Call it
 * after their floors were raised. */
size_t updates_cells_in_use(const struct storage *storage, size_t *cells);

/* For a reader whose copy of that many bytes an update has spoiled, `failures` times in a row. It
 * asks an updater to pause, for longer each time. False once the reader should go back to its
 * caller, which has a timeout to keep. */
bool updates_allow_retry(const struct storage *storage, unsigned failures, size_t bytes);

/* Puts the latest values into copies of consecutive rows. False if updates kept coming. */
bool updates_apply(const struct storage *storage, struct row first, size_t count, char *rows);
