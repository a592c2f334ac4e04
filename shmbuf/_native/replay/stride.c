#include "stride.h"

#include <stdlib.h>
#include <string.h>

#define MOST_REMEMBERED 4096
#define START_UNKNOWN UINT64_MAX
#define STARTS_IN_WORD (UINT64_C(0x0101010101010101) * ROW_STARTS)

enum lane_starts { NOT_LOOKED, SOME_START, NO_START };

/* A pass over a lane asks for one row after another, and each then costs a single step. */
struct stride_memory {
    uint8_t *lanes;
    size_t count;
    struct asked {
        uint64_t lane_after, position, start; /* the first is 0 while it is unused */
    } envs[];
};

struct stride_memory *stride_memory_new(const struct store *store) {
    size_t count = MIN(store->envs, MOST_REMEMBERED);
    struct stride_memory *memory =
        calloc(1, sizeof *memory + count * sizeof *memory->envs + store->lane_count);
    if (memory) {
        memory->count = count;
        memory->lanes = (uint8_t *)(memory->envs + count);
    }
    return memory;
}

static bool word_has_start(const struct store *store, size_t cell) {
    uint64_t flags;
    memcpy(&flags, store->flags + cell, sizeof flags);
    return flags & STARTS_IN_WORD;
}

/* The latest start among every `every`th row from this one back to position `least`. */
static uint64_t latest_start(struct reading *reading, struct row row, size_t every,
                             uint64_t least) {
    const struct store *store = reading->store;
    for (;;) {
        size_t most = MIN(row.offset, row.position - least), back = 0;
        while (every == 1 && back + 8 <= most && !word_has_start(store, row.cell - back - 7)) {
            back += 8;
        }
        while (back <= most && !(flags_at(store, row.cell - back) & ROW_STARTS)) {
            back += every;
        }
        effort_spend(reading->effort, back / (every == 1 ? 16 : every));
        if (back <= most) {
            return row.position - back;
        }
        if (row.position - least < back) {
            return START_UNKNOWN;
        }
        row = locate(store, row.lane, row.position - back);
    }
}

static bool lane_has_start(struct reading *reading, size_t lane) {
    uint8_t *known = &reading->stride_memory->lanes[lane];
    if (*known == NOT_LOOKED) {
        struct span span = reading->views[lane].span;
        struct row newest = locate(reading->store, lane, span.end - 1);
        bool some = latest_start(reading, newest, 1, span.oldest) != START_UNKNOWN;
        *known = some ? SOME_START : NO_START;
    }
    return *known == SOME_START;
}

static bool stride_allows(struct reading *reading, struct row row) {
    const struct store *store = reading->store;
    uint64_t start = 0;
    if (lane_has_start(reading, row.lane)) {
        struct stride_memory *memory = reading->stride_memory;
        struct asked *last = &memory->envs[row.position % store->envs % memory->count];
        uint64_t oldest = reading->views[row.lane].span.oldest;
        bool follows = last->lane_after == row.lane + 1 && last->position <= row.position &&
                       last->position >= oldest &&
                       (row.position - last->position) % store->envs == 0;
        start = latest_start(reading, row, store->envs, follows ? last->position : oldest);
        if (start == START_UNKNOWN) {
            start = follows ? last->start : START_UNKNOWN;
        } else if (!row_is_intact(store, row.lane, start)) {
            start = START_UNKNOWN; /* the flags may have been a later lap's */
        }
        *last = (struct asked){row.lane + 1, row.position, start};
    }
    return start != START_UNKNOWN &&
           (row.position - start) / store->envs % reading->request->stride == 0;
}

bool sequence_suits(struct reading *reading, const struct pick *pick) {
    const struct request *request = reading->request;
    return (!request->full ||
            (pick->burn_in == request->burn_in && pick->ahead == request->length)) &&
           (request->stride <= 1 || stride_allows(reading, pick->row));
}
