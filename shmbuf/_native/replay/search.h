/* One pass over all rows for those that can be sampled, for when rejection sampling has failed. A
 * pass that outlasts its call's effort stays with the storage, and the next call goes on with it.
 */
#pragma once

#include "window.h"

struct candidate {
    uint64_t id;
    uint32_t steps; /* of an episode */
};

/* What a search looks for. Each kind can have one unfinished. */
enum search_kind { FOR_ROWS, FOR_EPISODES, FOR_SUITING_ROWS, FOR_ANY_CLEAN_ROW, SEARCH_KINDS };

struct search {
    size_t length, burn_in, stride; /* that its rows must suit */
    bool full;
    size_t lane;
    uint64_t position, end; /* in that lane; `end` is 0 until it is entered */
    uint32_t steps;         /* walked so far in the episode that starts there */
    bool met_clean, met_bad;
    uint64_t visited, usable;
    size_t kept;
    struct candidate candidates[]; /* the usable rows, or a uniform sample of them */
};

static inline enum search_kind search_kind_of(const struct request *request) {
    if (request->whole_episodes) {
        return FOR_EPISODES;
    }
    return request_is_choosy(request) ? FOR_SUITING_ROWS : FOR_ROWS;
}

static inline bool search_is_pending(const struct reading *reading) {
    return load_relaxed(&reading->storage->searches[search_kind_of(reading->request)]);
}

/* DONE with a search that the caller must free; STARVED or ALL_BAD if there is no candidate. With
 * `found` NULL, it only tells those two apart. */
enum outcome search_rows(struct reading *reading, uint64_t *random, struct search **found);

void search_forget(struct storage *storage);
