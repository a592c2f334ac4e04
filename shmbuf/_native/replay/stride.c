#include "stride.h"

#include <stdlib.h>
#include <string.h>

#define MOST_REMEMBERED 4096
#define START_UNKNOWN UINT64_MAX
#define IN_EACH_BYTE UINT64_C(0x0101010101010101)

enum lane_starts { NOT_LOOKED, SOME_START, NO_START };

/* Remembers the episode starts found lately. A pass over a lane asks about one row after another,
 * and each answer then costs only one step back. */
struct stride_memory {
    uint8_t *lanes;
    size_t count;
    struct asked {
        uint64_t lane_after, position, start; /* the first is 0 while it is unused */
    } envs[];
};

struct stride_memory *stride_memory_new(const struct storage *storage) {
    size_t count = MIN(storage->envs, MOST_REMEMBERED);
    struct stride_memory *memory =
        calloc(1, sizeof *memory + count * sizeof *memory->envs + storage->lane_count);
    if (memory) {
        memory->count = count;
        memory->lanes = (uint8_t *)(memory->envs + count);
    }
    return memory;
}

static bool any_of_eight(const struct storage *storage, size_t cell, uint8_t wanted) {
    uint64_t flags;
    memcpy(&flags, storage->flags + cell, sizeof flags);
    return flags & IN_EACH_BYTE * wanted;
}

/* Moves back by `every` rows at a time, to position `least` at most, until one has a wanted flag.
 */
static bool find_behind(struct reading *reading, struct row *at, size_t every, uint64_t least,
                        uint8_t wanted) {
    struct row row = *at;
    const struct storage *storage = reading->storage;
    for (;;) {
        size_t most = MIN(row.offset, row.position - least), back = 0;
        while (every == 1 && back + 8 <= most &&
               !any_of_eight(storage, row.cell - back - 7, wanted)) {
            back += 8;
        }
        while (back <= most && !(flags_at(storage, row.cell - back) & wanted)) {
            back += every;
        }
        effort_spend(reading->effort, back / (every == 1 ? 16 : every));
        if (back <= most) {
            *at = (struct row){row.position - back, row.cell - back, row.offset - back, row.lane};
            return true;
        }
        if (row.position - least < back) {
            return false;
        }
        row = locate(storage, row.lane, row.position - back);
    }
}

/* The start of the row's episode, or `otherwise` if nothing from position `least` on tells. A cut
 * is a seam unless it follows an invalid row, which is a step like any other. */
static uint64_t episode_start(struct reading *reading, struct row row, uint64_t least,
                              uint64_t otherwise) {
    const struct storage *storage = reading->storage;
    while (find_behind(reading, &row, storage->envs, least, ROW_STARTS | ROW_CUT)) {
        if (flags_at(storage, row.cell) & ROW_STARTS) {
            /* Otherwise the flags may have been a later lap's. */
            return row_is_intact(storage, row.lane, row.position) ? row.position : START_UNKNOWN;
        }
        if (row.position < least + storage->envs) {
            break;
        }
        row = step_before(storage, row);
        if (!(flags_at(storage, row.cell) & ROW_INVALID)) {
            return START_UNKNOWN;
        }
    }
    return otherwise;
}

static bool lane_has_start(struct reading *reading, size_t lane) {
    uint8_t *known = &reading->stride_memory->lanes[lane];
    if (*known == NOT_LOOKED) {
        struct span span = reading->views[lane].span;
        struct row newest = locate(reading->storage, lane, span.end - 1);
        bool some = find_behind(reading, &newest, 1, span.oldest, ROW_STARTS);
        *known = some ? SOME_START : NO_START;
    }
    return *known == SOME_START;
}

static bool stride_allows(struct reading *reading, struct row row) {
    const struct storage *storage = reading->storage;
    uint64_t start = 0;
    if (lane_has_start(reading, row.lane)) {
        struct stride_memory *memory = reading->stride_memory;
        struct asked *last = &memory->envs[row.position % storage->envs % memory->count];
        uint64_t oldest = reading->views[row.lane].span.oldest;
        bool follows = last->lane_after == row.lane + 1 && last->position <= row.position &&
                       last->position >= oldest &&
                       (row.position - last->position) % storage->envs == 0;
        start = follows ? episode_start(reading, row, last->position, last->start)
                        : episode_start(reading, row, oldest, START_UNKNOWN);
        *last = (struct asked){row.lane + 1, row.position, start};
    }
    return start != START_UNKNOWN &&
           (row.position - start) / storage->envs % reading->request->stride == 0;
}

bool sequence_suits(struct reading *reading, const struct pick *pick) {
    const struct request *request = reading->request;
    return (!request->full ||
            (pick->burn_in == request->burn_in && pick->ahead == request->length)) &&
           (request->stride <= 1 || stride_allows(reading, pick->row));
}
