/* The memory of an elastic buffer: writers reserve it block by block, and the owner's watch gives
 * it back.
 *
 * To give a block back, the watch takes it as a writer would and marks it as having no memory. It
 * then waits for the readers in flight, and punches out whatever blocks still have that mark, while
 * it holds their locks. So a late punch never meets a block that has grown again. */
#pragma once

#include "grower.h"

void grower_init(struct grower *grower, struct store *store, size_t lane, uint64_t ticket,
                 struct gauges *gauges);

/* What the buffer has reserved, and its writers are reserving. */
uint64_t elastic_bytes(const struct store *store);

/* How many of the pool's units that is. */
size_t elastic_units(const struct pool *pool);

/* Evicts the oldest rows until that many bytes are ready to be given back, or the buffer is at its
 * minimum. Returns how many are. With `rows_only` it keeps the log's unused blocks. */
uint64_t elastic_retire(struct store *store, uint64_t ticket, uint64_t bytes, bool rows_only);

/* Frees the pages of all blocks that are marked as having none. False if the kernel refuses. What
 * another peer is using waits for a later sweep, and is added to `kept_bytes`. */
bool elastic_sweep(struct store *store, uint64_t ticket, uint64_t *kept_bytes);
