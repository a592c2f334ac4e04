/* The sampler's side of prioritized replay. Writers only leave a first priority beside each row;
 * the sampler turns those into leaves when it next looks, so the two share no lock. */
#pragma once

#include "../effort.h"
#include "locate.h"

/* Locks the tree against this process's other threads, and brings it up to date. Unless the outcome
 * is DONE, it has unlocked the tree again. */
enum outcome priority_lock(struct storage *storage, struct effort *effort);
void priority_unlock(struct storage *storage);

/* These two need the lock. The first finds the row whose leaf lies in that cell, if any does. */
bool priority_row(const struct storage *storage, size_t cell, struct row *row);
/* Returns whether the sum above the leaf fell. */
bool priority_drop(struct storage *storage, size_t cell);

/* Priorities must be finite. Counts in `late` the ids whose rows are gone. */
enum outcome priority_update(struct storage *storage, const int64_t *ids, const float *priorities,
                             size_t count, size_t *late, struct effort *effort);

/* Copies the leaves of contiguous rows, with -1 where a row has yet to get one. */
void priority_read_leaves(const struct storage *storage, struct row first, size_t count,
                          float *leaves);

/* Turns the leaves of sampled rows into importance weights, the largest of them 1. */
void priority_weigh(float *leaves, size_t count, float beta);
