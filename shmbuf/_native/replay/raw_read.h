/* Reading rows as they are, whether or not they could be sampled: for the guard's dump. The caller
 * asks afterwards whether they are intact. `end` is where the lane's committed rows end. */
#pragma once

#include "storage.h"

/* Copies part of the row's value. A stored-once value that is not there is zero. False if
 * updates kept coming. */
bool raw_copy(const struct store *store, const struct column *column, struct row row, uint64_t end,
              size_t start, size_t size, char *to);

/* Whether the row has a bad value. Nothing is reported. */
bool raw_is_bad(const struct store *store, struct row row, uint64_t end);
