/* Copying a resolved window into a sample, whatever its columns need: stacks, sums or decoding. */
#pragma once

#include "window.h"

void window_prefetch(const struct reading *reading, const struct pick *pick);

/* Prefetches the compressed values of the pick's own row. It reads that row to find them. */
void window_prefetch_entries(const struct reading *reading, const struct pick *pick);

/* Under quarantine it shortens a window whose sum of rewards overflows. */
void window_copy(const struct reading *reading, struct pick *pick, size_t index);

/* The n-step sums of a reward column for all the picks, from item `index` on. False if any is not
 * finite, which is for `window_copy` to settle. */
bool windows_sum_rewards(const struct reading *reading, size_t column, const struct pick *picks,
                         size_t index, size_t count);

/* A column at every step of all the picks' windows, from item `index` on. */
void windows_copy_along(const struct reading *reading, size_t column, const struct pick *picks,
                        size_t index, size_t count);
