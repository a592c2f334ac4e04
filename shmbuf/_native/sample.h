/* Reading rows: draw, copy, check that the writer has not come by, and redo those where it has. */
#pragma once

#include "window.h"

enum outcome sample_rows(struct store *store, const struct request *request, uint64_t seed);

/* Copies the rows with the request's ids. `found` tells which could be read; the rest are zero. */
enum outcome fetch_rows(struct store *store, const struct request *request, uint8_t *found);

/* Chooses one of the episodes that are held from start to end, each as likely as any other. */
enum outcome sample_episode(struct store *store, uint64_t seed, int64_t *first_id, size_t *steps);
