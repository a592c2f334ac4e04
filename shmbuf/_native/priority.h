/* The sampler's side of prioritized replay. Writers only leave a first priority beside each row;
 * the sampler turns those into leaves when it next looks, so the two share no lock. */
#pragma once

#include "store.h"

/* The first three need `tree_mutex` held. */
bool priority_catch_up(struct store *store);

/* The position whose leaf lies in that cell, if any does. */
bool priority_position(const struct store *store, size_t cell, uint64_t *position);

void priority_drop(struct store *store, size_t cell);

/* For a new sampler, since the last may have died between a leaf and its sums. */
void priority_rebuild(struct store *store);

/* Priorities must be finite. Counts in `late` the ids whose rows are gone. */
enum outcome priority_update(struct store *store, const int64_t *ids, const float *priorities,
                             size_t count, size_t *late);

/* Turns the leaves of sampled rows into importance weights, the largest of them 1. */
void priority_weigh(float *leaves, size_t count, float beta);
