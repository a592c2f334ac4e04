/* A buffer's memory beyond its minimum. Writers reserve it block by block. If the buffer is
 * elastic, the owner's monitor frees it again.
 *
 * The monitor frees a block in two steps. To "retire" it, it evicts the block's rows as a writer
 * would, and marks it as having no memory. It then waits for the reads in flight. To "sweep", it
 * locks each block that still has that mark, and punches a hole in its place. So a late sweep never
 * frees a block that a writer has reserved again. */
#pragma once

#include "log.h"

void grower_init(struct grower *grower, struct storage *storage, size_t lane, uint64_t ticket,
                 struct limit_reader *limits);

/* Call it before taking a block of a store's index, which drops its oldest rows if it cannot grow.
 * It has the monitor take the room from the cache. False as for `ask_for_room`. */
bool elastic_ready_index(struct grower *grower);

/* What the buffer has reserved, and its writers are reserving. */
uint64_t elastic_bytes(const struct storage *storage);

/* The part of those bytes that it never frees: its minimum and, with a store, its index. */
uint64_t elastic_least_bytes(const struct storage *storage);

/* How many of the pool's units are reserved. */
size_t elastic_units(const struct pool *pool);

/* The rows that were ever added. */
uint64_t elastic_rows_added(const struct storage *storage);

/* Evicts the oldest rows until that many bytes are ready to be given back, or the buffer is at its
 * minimum. Returns how many are, which can be up to `elastic_step_bytes` more. */
uint64_t elastic_retire(struct storage *storage, uint64_t ticket, uint64_t bytes);
uint64_t elastic_step_bytes(const struct storage *storage);

/* The same for blocks whose rows the log has already evicted, so that no row is lost. */
uint64_t elastic_retire_empty_rows(struct storage *storage, uint64_t ticket);

/* Frees the pages of all blocks that are marked as having none. False if the kernel refuses. What
 * another peer is using waits for a later sweep, and is added to `kept_bytes`. */
bool elastic_sweep(struct storage *storage, uint64_t ticket, uint64_t *kept_bytes);
