/* Reads how much is left under each limit, without Python. */
#pragma once

#include "level.h"

struct gauges;

/* Fills in the limits that have a size now, and returns how many. `elastic_bytes` is what the
 * arena's elastic buffers have reserved, for the limits whose use no file tells. Any thread may
 * call it, also in a forked child. A limit that cannot be read has no headroom, and the size that
 * it last had, or 0. */
size_t gauges_read(struct gauges *gauges, uint64_t elastic_bytes, struct level levels[MOST_GAUGES]);

struct gauge_table;

/* Returns gauges that know of no limit yet, or NULL. */
struct gauges *gauges_new(void);
void gauges_free(struct gauges *gauges);

/* Takes over the table, in place of the last. One thread at a time may call it, beside readers. */
bool gauges_replace_table(struct gauges *gauges, struct gauge_table *table);

/* Names processes of the job, for the limits that go by them. The first call starts a thread, and
 * can fail with errno set. One thread at a time may call it, beside readers. */
bool gauges_add_processes(struct gauges *gauges, const int *pids, size_t count);
