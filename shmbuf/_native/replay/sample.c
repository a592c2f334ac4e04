#include "sample.h"

#include "../kernels/copy.h"
#include "../kernels/random.h"
#include "../kernels/stream.h"
#include "draw.h"
#include "priority.h"

#include <stdlib.h>
#include <string.h>

/* Rows are copied a block at a time, field by field, with this much on its way from memory. */
#define BLOCK_ROWS 32
#define BLOCK_BYTES 65536
#define AHEAD_BYTES 8192
#define LEAST_STREAMED_PART 256
#define LEAST_STREAMED_BYTES ((size_t)1 << 20)
#define MOST_STREAMS 32
#define WINDOWS_AHEAD 4
#define MOST_REDRAWS 1000

static bool drawing_open(struct drawing *drawing, struct reading *reading, struct store *store,
                         const struct request *request, uint64_t seed, struct effort *effort) {
    struct view *views = malloc(store->lane_count * (sizeof *views + sizeof(uint64_t)));
    *reading =
        (struct reading){store,
                         request,
                         views,
                         effort,
                         findings_withhold(store->findings),
                         false,
                         store->largest_compressed ? calloc(1, sizeof(struct decoder)) : NULL};
    *drawing = (struct drawing){.reading = reading, .random = scramble(seed)};
    drawing->rows_through = views ? (uint64_t *)(views + store->lane_count) : NULL;
    return views && (reading->decoder || !store->largest_compressed);
}

static void drawing_close(struct drawing *drawing) {
    free(drawing->reading->views);
    free(drawing->search);
    if (drawing->reading->decoder) {
        decoder_free(drawing->reading->decoder);
        free(drawing->reading->decoder);
    }
}

/* For a pick that is intact. */
static enum outcome outcome_of(const struct reading *reading, const struct pick *pick) {
    if (!pick->undecodable) {
        return DONE;
    }
    return reading->decoder->out_of_memory ? NO_MEMORY : CORRUPT;
}

/* A plain sample is copied in parts: whole rows if it is packed, and otherwise each column. */
struct part {
    char *to;
    ptrdiff_t stride;
    size_t offset, size;
    bool streamed;
};

static struct part part_of(const struct reading *reading, size_t number, size_t index) {
    const struct store *store = reading->store;
    const struct request *request = reading->request;
    struct part part = {request->packed, (ptrdiff_t)store->row_bytes, 0, store->row_bytes, false};
    if (!request->packed) {
        part = (struct part){request->targets[number].data, request->targets[number].stride,
                             store->columns[number].offset, store->columns[number].size, false};
    }
    part.to += (ptrdiff_t)index * part.stride;
    part.streamed = part.size >= LEAST_STREAMED_PART &&
                    request->count * part.size >= LEAST_STREAMED_BYTES &&
                    part.stride == (ptrdiff_t)part.size && number < MOST_STREAMS;
    return part;
}

/* Rows that the guard has not reached are scanned here, while they are in the cache. */
static void copy_plain(struct reading *reading, const struct pick *picks, size_t index,
                       size_t count, bool *clean) {
    const struct store *store = reading->store;
    size_t size = store->row_bytes, prefetched = 0;
    size_t block = MIN(MAX(BLOCK_BYTES / size, 1), BLOCK_ROWS);
    size_t ahead = MAX(AHEAD_BYTES / (size + CACHE_LINE), 1);
    size_t part_count = reading->request->packed ? 1 : store->column_count;
    const char *rows[MOST_PICKS];
    struct stream streams[MOST_STREAMS];
    uint64_t spent = reading->effort->spent;
    for (size_t i = 0; i < count; i++) {
        rows[i] = row_at(store, picks[i].row.cell);
    }
    for (size_t first = 0; first < count; first += block) {
        size_t end = MIN(first + block, count);
        for (; prefetched < MIN(end + ahead, count); prefetched++) {
            prefetch_row(rows[prefetched], size);
        }
        for (size_t p = 0; p < part_count; p++) {
            struct part part = part_of(reading, p, index + first);
            if (!part.streamed) {
                copy_gathered(part.to, part.stride, rows + first, part.offset, part.size,
                              end - first);
                continue;
            }
            if (first == 0) {
                stream_open(&streams[p], part.to);
            }
            for (size_t i = first; i < end; i++) {
                stream_write(&streams[p], rows[i] + part.offset, part.size);
            }
            if (end == count) {
                stream_close(&streams[p]);
            }
        }
        for (size_t i = first; reading->withholding && i < end; i++) {
            clean[i] = row_is_usable(reading, picks[i].row, true);
        }
    }
    reading->effort->spent = spent; /* these scans are part of the copy */
}

static void copy_windows(const struct reading *reading, struct pick *picks, size_t index,
                         size_t count) {
    for (size_t i = 0, prefetched = 0; i < count; i++) {
        for (; prefetched < MIN(i + WINDOWS_AHEAD, count); prefetched++) {
            window_prefetch(reading, &picks[prefetched]);
        }
        window_copy(reading, &picks[i], index + i);
    }
}

/* Each lane's claim is read once, since every read takes its cache line from the writer. */
static void keep_intact(struct reading *reading, const struct pick *picks, size_t count,
                        bool *good) {
    const struct store *store = reading->store;
    for (size_t lane = 0; lane < store->lane_count; lane++) {
        reading->views[lane].intact = lane_oldest_intact(&store->lanes[lane], store->lane_rows);
    }
    for (size_t i = 0; i < count; i++) {
        good[i] &= window_start(store, &picks[i]) >= reading->views[picks[i].row.lane].intact &&
                   window_kept_its_final(store, &picks[i]);
    }
}

static enum outcome redraw(struct drawing *drawing, struct pick *pick, float *leaf, size_t index) {
    for (int attempt = 0; attempt < MOST_REDRAWS; attempt++) {
        enum outcome outcome = draw_picks(drawing, pick, leaf, 1, true);
        if (outcome != DONE) {
            return outcome;
        }
        window_copy(drawing->reading, pick, index);
        if (window_is_intact(drawing->reading->store, pick)) {
            return outcome_of(drawing->reading, pick);
        }
    }
    return OVERTAKEN;
}

static enum outcome sample_chunk(struct drawing *drawing, size_t index, size_t count) {
    struct reading *reading = drawing->reading;
    const struct request *request = reading->request;
    struct pick picks[MOST_PICKS];
    float leaves[MOST_PICKS];
    bool good[MOST_PICKS], plain = request_is_plain(reading->store, request);
    enum outcome outcome = draw_picks(drawing, picks, leaves, count, !plain);
    if (outcome != DONE) {
        return outcome;
    }
    CRASH_POINT("sample.drawn");
    memset(good, true, count);
    if (plain) {
        copy_plain(reading, picks, index, count, good);
    } else {
        copy_windows(reading, picks, index, count);
    }
    CRASH_POINT("sample.copied");
    keep_intact(reading, picks, count, good);
    for (size_t i = 0; i < count; i++) {
        outcome = good[i] ? outcome_of(reading, &picks[i])
                          : redraw(drawing, &picks[i], &leaves[i], index + i);
        if (outcome != DONE) {
            return outcome;
        }
        request->ids[index + i] = id_of(reading->store, picks[i].row);
    }
    if (request->weights) {
        memcpy(request->weights + index, leaves, count * sizeof *leaves);
    }
    for (size_t i = 0; request->discounts && i < count; i++) {
        double discount = request->gamma;
        for (size_t k = 1; k < picks[i].ahead; k++) {
            discount *= request->gamma;
        }
        request->discounts[index + i] = (float)discount;
    }
    return DONE;
}

enum outcome sample_rows(struct store *store, const struct request *request, uint64_t seed,
                         struct effort *effort) {
    struct reading reading;
    struct drawing drawing;
    enum outcome outcome =
        drawing_open(&drawing, &reading, store, request, seed, effort) ? DONE : NO_MEMORY;
    for (size_t index = 0; outcome == DONE && index < request->count; index += MOST_PICKS) {
        word *reads = read_begin(&store->readers);
        outcome = sample_chunk(&drawing, index, MIN(MOST_PICKS, request->count - index));
        read_end(reads);
    }
    drawing_close(&drawing);
    if (outcome != DONE) {
        return outcome;
    }
    for (size_t i = 0; request->weights && i < request->count; i += request->minibatch) {
        priority_weigh(request->weights + i, MIN(request->minibatch, request->count - i),
                       (float)request->beta);
    }
    return DONE;
}

static bool fetch_row(struct reading *reading, uint64_t id, size_t index, enum outcome *outcome) {
    struct pick pick = {.row = row_of_id(reading->store, id)};
    if (!view_has(reading, pick.row) || !window_resolve(reading, &pick)) {
        return false;
    }
    window_copy(reading, &pick, index);
    bool intact = window_is_intact(reading->store, &pick);
    *outcome = intact ? outcome_of(reading, &pick) : DONE;
    return intact;
}

enum outcome fetch_rows(struct store *store, const struct request *request, size_t *found) {
    struct reading reading;
    struct drawing drawing;
    struct effort effort = {0};
    if (!drawing_open(&drawing, &reading, store, request, 0, &effort)) {
        drawing_close(&drawing);
        return NO_MEMORY;
    }
    /* A read that may hold up the giving back of memory is kept short. */
    size_t together = is_elastic(store) ? 16 * MOST_PICKS : request->count;
    enum outcome outcome = DONE;
    *found = 0;
    for (size_t i = 0; outcome == DONE && i < request->count;) {
        word *reads = read_begin(&store->readers);
        outcome = view_refresh(&reading) ? DONE : CORRUPT;
        for (size_t end = MIN(i + together, request->count); outcome == DONE && i < end; i++) {
            if (fetch_row(&reading, (uint64_t)request->ids[i], *found, &outcome)) {
                request->ids[(*found)++] = request->ids[i];
            }
        }
        read_end(reads);
    }
    drawing_close(&drawing);
    return outcome;
}

enum outcome sample_episodes(struct store *store, uint64_t seed, size_t min_steps,
                             struct candidate *episodes, size_t *count, struct effort *effort) {
    struct request request = {.count = 1, .n_step = 1, .whole_episodes = true};
    struct reading reading;
    struct drawing drawing;
    enum outcome outcome =
        drawing_open(&drawing, &reading, store, &request, seed, effort) ? DONE : NO_MEMORY;
    size_t made = 0;
    for (size_t steps = 0; outcome == DONE && made < *count && steps < min_steps; made++) {
        struct pick pick;
        drawing.random = scramble(seed + made);
        drawing.rejected = 0;
        word *reads = read_begin(&store->readers);
        if ((outcome = draw_picks(&drawing, &pick, NULL, 1, true)) == DONE) {
            episodes[made] = (struct candidate){(uint64_t)id_of(store, pick.row), pick.ahead};
            steps += pick.ahead;
            outcome = window_is_intact(store, &pick) ? DONE : OVERTAKEN;
        }
        read_end(reads);
    }
    drawing_close(&drawing);
    *count = made;
    return outcome;
}
