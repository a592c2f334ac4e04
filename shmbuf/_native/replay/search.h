/* One pass over all rows for those that can be sampled, for when rejection sampling has failed. A
 * pass that outlasts its call's effort stays with the store, and the next call goes on with it. */
#pragma once

#include "window.h"

struct candidate {
    uint64_t id;
    uint32_t steps; /* of an episode */
};

struct search {
    size_t lane;
    uint64_t position, end; /* in that lane; `end` is 0 until it is entered */
    uint32_t steps;         /* walked so far in the episode that starts there */
    bool met_clean, met_bad;
    uint64_t visited, usable;
    size_t kept;
    struct candidate candidates[]; /* the usable rows, or a uniform sample of them */
};

static inline bool search_is_pending(struct store *store, bool episodes) {
    return load_relaxed(&store->searches[episodes]);
}

/* DONE with a search that the caller must free; STARVED or ALL_BAD if there is no candidate. */
enum outcome search_rows(struct reading *reading, uint64_t *random, struct search **found);

void search_forget(struct store *store);
