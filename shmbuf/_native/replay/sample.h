/* Reading rows: draw them, copy them, check that none was overwritten meanwhile, and draw again for
 * those that were. */
#pragma once

#include "search.h"

/* Consecutive items of a request's targets. Their weights are scaled together, as a minibatch's. */
struct segment {
    uint64_t first, count;
};

/* Fills the segments, which have the request's `count` of rows in all. */
enum outcome sample_rows(struct storage *storage, const struct request *request,
                         const struct segment *segments, size_t count, uint64_t seed,
                         struct effort *effort);

/* Copies those of the rows with the request's ids that can be sampled, side by side. It overwrites
 * the ids with theirs, and counts them in `found`. After CONTENDED or UNFINISHED, call it again
 * with those ids.
 */
enum outcome fetch_rows(struct storage *storage, const struct request *request, size_t *found,
                        struct effort *effort);

/* Chooses up to `*count` of the episodes that are held from start to end, each as likely as any
 * other, and stops once they have `min_steps`. Episode i uses `seed + i`. */
enum outcome sample_episodes(struct storage *storage, uint64_t seed, size_t min_steps,
                             struct candidate *episodes, size_t *count, struct effort *effort);
