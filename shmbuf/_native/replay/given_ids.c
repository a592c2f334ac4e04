#include "given_ids.h"

#include "window.h"

#include <stdlib.h>

/* The monitor waits for reads in flight before it frees memory, so each read is kept short. */
#define ROWS_PER_READ 4096

void ids_add_tag(const struct storage *storage, int64_t *ids, size_t count) {
    int64_t tag = id_tag(storage);
    for (size_t i = 0; i < count; i++) {
        ids[i] += ids[i] < 0 ? 0 : tag;
    }
}

static bool may_hold_unreadable_rows(const struct storage *storage) {
    bool may =
        storage->most_frames > 1 || storage->final_bytes || findings_withhold(storage->findings);
    for (size_t lane = 0; !may && lane < storage->lane_count; lane++) {
        may = load_relaxed(&storage->lanes[lane].invalid_end) > 0;
    }
    return may;
}

static bool is_unreadable(struct reading *reading, struct row row) {
    const struct storage *storage = reading->storage;
    if (!view_has(reading, row)) {
        return false;
    }
    if (storage->most_frames == 1 && !storage->final_bytes) {
        return !row_is_usable(reading, row, true);
    }
    /* Stored once, a row of the newest step gets its next observation from the next add. */
    struct pick pick = {.row = row};
    bool is_newest = row.position + storage->envs >= reading->views[row.lane].span.end;
    return !(is_newest ? window_resolve_start(reading, &pick) : window_resolve(reading, &pick));
}

struct counting {
    struct reading *reading;
    const int64_t *ids;
    size_t count, *total;
};

static enum outcome count_unreadable(void *context) {
    const struct counting *counting = context;
    struct reading *reading = counting->reading;
    size_t found = 0;
    if (!view_refresh(reading)) {
        return CORRUPT;
    }
    for (size_t i = 0; i < counting->count; i++) {
        int64_t id = own_id(reading->storage, counting->ids[i]);
        found += id >= 0 && is_unreadable(reading, row_of_id(reading->storage, (uint64_t)id));
    }
    *counting->total += found;
    return DONE;
}

enum outcome ids_count_unreadable(struct storage *storage, const int64_t *ids, size_t count,
                                  size_t *total) {
    if (!may_hold_unreadable_rows(storage)) {
        return DONE;
    }
    struct request request = {.n_step = 1};
    struct effort effort = {0};
    struct reading reading = {.storage = storage,
                              .request = &request,
                              .views = malloc(storage->lane_count * sizeof(struct view)),
                              .effort = &effort,
                              .withholding = findings_withhold(storage->findings)};
    enum outcome outcome = reading.views ? DONE : NO_MEMORY;
    for (size_t i = 0; outcome == DONE && i < count; i += ROWS_PER_READ) {
        struct counting counting = {&reading, ids + i, MIN(ROWS_PER_READ, count - i), total};
        outcome = readers_run(&storage->readers, count_unreadable, &counting);
    }
    free(reading.views);
    return outcome;
}
