/* One set of priorities for several samplers, who share no lock.
 *
 * Each sampler has a sum tree that only it touches. What they share is a word for each
 * row: its leaf, under a stamp made from its id. The word changes only by compare-and-swap, after a
 * look at the floor, so a late store either fails or leaves a stamp that fits no row that is held.
 *
 * A sampler lists the ids in its own log before it swaps their words, and the others read those
 * words again before they draw. They keep reading the entries past `settled`, since that sampler
 * may yet swap them, or have died half way. One that the log has lapped takes all its leaves anew.
 * tests/model/shared_leaves.pml checks this. */
#pragma once

#include "locate.h"

#define MOST_SAMPLERS 64
#define MOST_LOGGED 256 /* ids at a time */

static inline bool leaves_are_shared(const struct storage *storage) {
    return storage->sampler_count > 1;
}

/* For a process that has just become that sampler. False if memory is short. */
bool shared_leaves_join(struct storage *storage, size_t sampler);

/* False unless a sampler has given the row a leaf. */
bool shared_leaf_load(const struct storage *storage, struct row row, float *leaf);

/* Gives the row that leaf unless it has one, and returns the one that counts. */
float shared_leaf_offer(struct storage *storage, struct row row, float leaf);

/* For an arena that has no sampler yet. */
void shared_leaf_restore(struct storage *storage, struct row row, float leaf);

/* Sets the leaves of up to MOST_LOGGED rows, for every sampler. A row that is gone keeps none. */
void shared_leaves_set(struct storage *storage, const struct row *rows, const float *leaves,
                       size_t count);

/* Brings the other samplers' updates into this one's tree, and returns how many there were. */
size_t shared_leaves_follow(struct storage *storage);
