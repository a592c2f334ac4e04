#include "continuity.h"

#define LEAST_STEPS 64
/* Of more rows than this, only evenly spaced stretches are counted. */
#define MOST_COUNTED_ROWS 65536
#define STRETCH_ROWS 256
/* Near the threshold, the count is renewed once in this share of the buffer's rows. */
#define RECOUNTS_PER_LAP 64

static struct jump_count count_jumps(const struct reading *reading, uint64_t one_in) {
    const struct storage *storage = reading->storage;
    struct jump_count count = {0};
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        struct span span = reading->views[lane].span;
        for (uint64_t position = span.oldest; position < span.end;) {
            struct row row = locate(storage, lane, position);
            uint64_t rows =
                MIN(MIN(span.end - position, contiguous_rows(storage, row)), STRETCH_ROWS);
            uint64_t weight = MIN(one_in, (span.end - position) / rows);
            for (size_t i = 0; i < rows; i++) {
                uint8_t flags = flags_at(storage, row.cell + i);
                bool jumps = (flags & (ROW_JUMPS | ROW_INVALID)) == ROW_JUMPS;
                count.jumps += weight * jumps;
                count.steps += weight * (jumps || !(flags & (ROW_CUT | ROW_INVALID)));
            }
            position += rows * weight;
        }
    }
    return count;
}

bool mostly_jumps(const struct reading *reading, struct jump_count *count) {
    struct storage *storage = reading->storage;
    uint64_t held = 0, turnover = 0; /* the second counts rows that came, and rows that went */
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        struct span span = reading->views[lane].span;
        held += span.end - span.oldest;
        turnover += span.end + span.oldest;
    }
    if (turnover < load_relaxed(&storage->recount_jumps_at)) {
        return false;
    }
    *count = count_jumps(reading, MAX((held + MOST_COUNTED_ROWS - 1) / MOST_COUNTED_ROWS, 1));
    /* The answer cannot turn to yes before this many more rows have come or gone. */
    uint64_t margin = MAX(count->steps + 1 - MIN(2 * count->jumps, count->steps + 1),
                          LEAST_STEPS - MIN(count->steps, LEAST_STEPS));
    if (margin) {
        store_relaxed(&storage->recount_jumps_at, turnover + MAX(margin, held / RECOUNTS_PER_LAP));
    }
    return !margin;
}

static bool joins_steps(const struct storage *storage, const struct request *request) {
    bool joins = request->n_step > 1 || request->burn_in + request->length > 1;
    bool may_stack = storage->most_frames > 1 && request->targets;
    for (size_t c = 0; may_stack && !joins && c < storage->column_count; c++) {
        joins = request->targets[c].data && storage->columns[c].frames > 1;
    }
    return joins;
}

bool windows_are_disjoint(const struct reading *reading) {
    struct jump_count count;
    return reading->storage->checks_continuity && joins_steps(reading->storage, reading->request) &&
           mostly_jumps(reading, &count);
}
