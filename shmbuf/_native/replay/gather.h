/* Copying many picks into a sample: column by column where that will do, and on several threads. */
#pragma once

#include "window.h"

/* Copies the picks to the items from `index` on. A plain request's rows that lack a verdict are
 * scanned too, and the bad ones made false in `clean`. If the disk fails, the effort says so. */
void gather_picks(struct reading *reading, struct pick *picks, size_t index, size_t count,
                  bool *clean);

/* Copies one pick that has been scanned, on this thread. */
void gather_pick(struct reading *reading, struct pick *pick, size_t index);
