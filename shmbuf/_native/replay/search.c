#include "search.h"

#include "../kernels/random.h"
#include "../memory/sigbus.h"
#include "stride.h"

#include <stdlib.h>

#define MOST_CANDIDATES 65536
#define SKIPPED_TOGETHER 4096
#define VISIT_COST 12

_Static_assert(SEARCH_KINDS == sizeof((struct storage *)0)->searches / sizeof(void *), "one each");

/* Moves past the rows that their flags alone rule out, and returns how many. */
static size_t skip_by_flags(const struct reading *reading, const struct search *search,
                            struct row row) {
    const struct storage *storage = reading->storage;
    uint8_t wanted = reading->request->whole_episodes && search->met_clean ? ROW_STARTS : 0;
    size_t most =
        MIN(MIN(search->end - row.position, contiguous_rows(storage, row)), SKIPPED_TOGETHER);
    size_t count = 0;
    while (count < most &&
           (flags_at(storage, row.cell + count) & (ROW_INVALID | wanted)) != wanted) {
        count++;
    }
    return count;
}

/* Reservoir sampling. */
static void keep(struct search *search, struct candidate candidate, uint64_t *random) {
    uint64_t at = search->usable < MOST_CANDIDATES ? search->usable
                                                   : random_below(random, search->usable + 1);
    if (at < MOST_CANDIDATES) {
        search->candidates[at] = candidate;
    }
    search->kept = MIN(++search->usable, MOST_CANDIDATES);
}

/* Returns false if the effort ran out inside the row's episode. */
static bool visit(struct reading *reading, struct search *search, struct row row,
                  uint64_t *random) {
    struct pick pick = {.row = row, .ahead = search->steps};
    bool usable;
    search->met_clean = search->met_clean || row_is_usable(reading, row, true);
    if (reading->request->whole_episodes) {
        enum episode episode = episode_resolve(reading, &pick);
        if (episode == EPISODE_UNDECIDED) {
            search->steps = pick.ahead;
            return false;
        }
        usable = episode == EPISODE_WHOLE;
    } else {
        usable =
            search->met_clean && window_resolve(reading, &pick) && sequence_suits(reading, &pick);
    }
    if (usable) {
        keep(search, (struct candidate){(uint64_t)id_of(reading->storage, row), pick.ahead},
             random);
    }
    search->steps = 0;
    return true;
}

static bool search_lane(struct reading *reading, struct search *search, enum search_kind kind,
                        uint64_t *random) {
    const struct storage *storage = reading->storage;
    struct span span = reading->views[search->lane].span;
    if (!search->end) {
        search->end = span.end;
    }
    if (search->position < span.oldest) {
        search->position = span.oldest;
        search->steps = 0;
    }
    search->end = MIN(search->end, span.end);
    struct row row = locate(storage, search->lane, search->position);
    while ((search->position = row.position) < search->end) {
        if (kind == FOR_ANY_CLEAN_ROW && search->met_clean) {
            break;
        }
        if (effort_is_spent(reading->effort)) {
            return false;
        }
        size_t skipped = search->steps ? 0 : skip_by_flags(reading, search, row);
        if (!skipped && !visit(reading, search, row, random)) {
            return false;
        }
        effort_spend(reading->effort, skipped ? skipped : VISIT_COST);
        search->visited += MAX(skipped, 1);
        row = row_plus(storage, row, MAX(skipped, 1));
    }
    return true;
}

static struct search *swap_pending(struct storage *storage, enum search_kind kind,
                                   struct search *search) {
    return atomic_exchange_explicit(&storage->searches[kind], search,
                                    memory_order_acq_rel); /* [search] */
}

/* Of two threads' searches, the one that has come further stays. */
static void put_aside(struct storage *storage, enum search_kind kind, struct search *search) {
    uint64_t visited = search->visited;
    struct search *other = swap_pending(storage, kind, search);
    free(other && other->visited > visited ? swap_pending(storage, kind, other) : other);
}

enum outcome search_rows(struct reading *reading, uint64_t *random, struct search **found) {
    struct storage *storage = reading->storage;
    const struct request *request = reading->request;
    enum search_kind kind = found ? search_kind_of(request) : FOR_ANY_CLEAN_ROW;
    /* Only under `full` does it matter how many steps are asked for. */
    struct request least = {.n_step = 1, .whole_episodes = request->whole_episodes};
    if (kind == FOR_SUITING_ROWS) {
        least.stride = request->stride;
        least.full = request->full;
        least.length = request->full ? request->length : 0;
        least.burn_in = request->full ? request->burn_in : 0;
    }
    struct reading passing = *reading;
    struct search *search = swap_pending(storage, kind, NULL);
    if (!search || search->length != least.length || search->burn_in != least.burn_in ||
        search->stride != least.stride || search->full != least.full) {
        free(search);
        if (!(search = malloc(sizeof *search + MOST_CANDIDATES * sizeof *search->candidates))) {
            return NO_MEMORY;
        }
        *search = (struct search){least.length, least.burn_in, least.stride, .full = least.full};
    }
    passing.request = &least;
    struct cleanup cleanup;
    cleanup_push(&cleanup, free, search);
    while (search->lane < storage->lane_count && search_lane(&passing, search, kind, random)) {
        search->lane++;
        search->position = search->end = search->steps = 0;
    }
    cleanup_pop(&cleanup);
    search->met_bad |= passing.met_bad;
    if (search->lane < storage->lane_count) {
        put_aside(storage, kind, search);
        return UNFINISHED;
    }
    if (search->kept && found) {
        *found = search;
        return DONE;
    }
    /* A clean row that only lacks its successor or its episode's end is a reason to wait. */
    bool all_bad = search->met_bad && !search->met_clean;
    free(search);
    return all_bad ? ALL_BAD : STARVED;
}

void search_forget(struct storage *storage) {
    for (enum search_kind kind = 0; kind < SEARCH_KINDS; kind++) {
        free(swap_pending(storage, kind, NULL));
    }
}
