#include "sample.h"

#include "../kernels/random.h"
#include "../workers.h"
#include "draw.h"
#include "gather.h"
#include "given_ids.h"
#include "priority.h"
#include "stride.h"

#include <stdlib.h>
#include <string.h>

#define LEAST_REDRAWS 8
#define MOST_REDRAWS 1000

/* Rows that are fetched together are checked together, and a writer may overtake the oldest of
 * them meanwhile. So one thread takes few at a time, unless they may be on disk. */
#define FETCHED_TOGETHER_BYTES ((size_t)256 << 10)

#define DECODING_WORK 8 /* times that of a plain copy */

static void stretch_cover(struct stretch *stretch, struct stretch more) {
    if (!stretch->size) {
        *stretch = more;
    } else if (more.size) {
        size_t end = MAX(stretch->offset + stretch->size, more.offset + more.size);
        stretch->offset = MIN(stretch->offset, more.offset);
        stretch->size = end - stretch->offset;
    }
}

/* Works out what the wanted columns need, and returns whether any is compressed. */
static bool survey_columns(struct reading *reading) {
    const struct storage *storage = reading->storage;
    const struct request *request = reading->request;
    size_t work = CACHE_LINE;
    bool decodes = false;
    reading->by_column = !request->length;
    for (size_t c = 0; request->targets && c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c],
                            *source = &storage->columns[column->source];
        if (!request->targets[c].data) {
            continue;
        }
        const struct column *stored = column->in_row ? column : source;
        bool compressed = column->compressed || (column->frames > 1 && source->compressed);
        struct stretch own = {stored->offset, stored->compressed ? sizeof(uint64_t) : stored->size};
        bool at_every_step = request->targets[c].along || column->role == ROLE_REWARD;
        stretch_cover(&reading->wanted, own);
        if (at_every_step) {
            stretch_cover(&reading->of_every_step, own);
        }
        if (column->in_row && (at_every_step || column->role != ROLE_FIRST)) {
            stretch_cover(&reading->of_last_step, own);
        }
        size_t values = column->frames * (request->targets[c].along ? request->n_step : 1);
        work += column->size * values * (compressed ? DECODING_WORK : 1);
        decodes |= compressed;
        reading->borrows |= !column->in_row;
        reading->mutable |= column->mutable || (column->frames > 1 && source->mutable);
        reading->by_column &= !compressed && column->frames == 1 && !column->mutable;
    }
    reading->wanted.size = MAX(reading->wanted.size, 1);
    reading->work_per_pick = work * (request->length ? request->burn_in + request->length : 1);
    return decodes;
}

static bool drawing_open(struct drawing *drawing, struct reading *reading, struct storage *storage,
                         const struct request *request, uint64_t seed, struct effort *effort) {
    struct view *views = malloc(storage->lane_count * (sizeof *views + sizeof(uint64_t)));
    *reading = (struct reading){storage,
                                request,
                                views,
                                effort,
                                findings_withhold(storage->findings),
                                .has_bytes = !storage->cached,
                                .threads = workers_available(request->threads)};
    *drawing = (struct drawing){.reading = reading, .random = scramble(seed)};
    drawing->rows_through = views ? (uint64_t *)(views + storage->lane_count) : NULL;
    return views &&
           (!survey_columns(reading) ||
            (reading->decoder = calloc(reading->threads, sizeof(struct decoder)))) &&
           (request->stride <= 1 || (reading->stride_memory = stride_memory_new(storage)));
}

static void drawing_close(struct drawing *drawing) {
    struct reading *reading = drawing->reading;
    for (size_t thread = 0; reading->decoder && thread < reading->threads; thread++) {
        decoder_free(&reading->decoder[thread]);
    }
    free(reading->decoder);
    free(reading->stride_memory);
    free(reading->views);
    free(drawing->search);
}

/* The outcome of copying a pick whose rows were not overwritten. */
static enum outcome outcome_of(const struct reading *reading, const struct pick *pick) {
    if (pick->contended) {
        return CONTENDED;
    }
    if (!pick->undecodable) {
        return DONE;
    }
    for (size_t thread = 0; thread < reading->threads; thread++) {
        if (reading->decoder[thread].out_of_memory) {
            return NO_MEMORY;
        }
    }
    return CORRUPT;
}

/* Makes `good` false for the picks that were overwritten, and returns whether all are good. It
 * reads each lane's floor once, however many picks that lane has. */
static bool keep_intact(struct reading *reading, const struct pick *picks, size_t count,
                        bool *restrict good) {
    const struct storage *storage = reading->storage;
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        reading->views[lane].intact = oldest_readable(storage, lane);
    }
    const struct view *views = reading->views;
    bool all_good = true;
    for (size_t i = 0; i < count; i++) {
        if (window_start(storage, &picks[i]) < views[picks[i].row.lane].intact) {
            good[i] = false;
        }
        all_good &= good[i];
    }
    return all_good;
}

/* Large rows get fewer attempts, so that the caller soon has a look at its timeout. */
static enum outcome redraw(struct drawing *drawing, struct pick *pick, float *leaf, size_t index) {
    size_t attempts = LEAST_REDRAWS + EFFORT_MOST / drawing->reading->work_per_pick;
    for (attempts = MIN(attempts, MOST_REDRAWS); attempts--;) {
        enum outcome outcome = draw_picks(drawing, pick, leaf, 1, true);
        if (outcome != DONE) {
            return outcome;
        }
        gather_pick(drawing->reading, pick, index);
        if (drawing->reading->effort->failure) {
            return drawing->reading->effort->failure;
        }
        if (window_is_intact(drawing->reading->storage, pick)) {
            return outcome_of(drawing->reading, pick);
        }
    }
    return OVERTAKEN;
}

static void give_discounts(float *restrict discounts, double gamma, const struct pick *picks,
                           size_t count) {
    double discount = gamma;
    for (size_t i = 0, steps = 1; i < count; i++) {
        if (picks[i].ahead != steps) {
            for (discount = gamma, steps = 1; steps < picks[i].ahead; steps++) {
                discount *= gamma;
            }
        }
        discounts[i] = (float)discount;
    }
}

static void give_masks(uint8_t *masks, size_t n_step, const struct pick *picks, size_t count) {
    memset(masks, true, count * n_step);
    for (size_t i = 0; i < count; i++) {
        if (picks[i].ahead < n_step) {
            memset(masks + i * n_step + picks[i].ahead, false, n_step - picks[i].ahead);
        }
    }
}

/* The items that one read fills. */
struct chunk {
    struct drawing *drawing;
    size_t index, count;
};

static enum outcome sample_chunk(void *context) {
    const struct chunk *chunk = context;
    struct drawing *drawing = chunk->drawing;
    size_t index = chunk->index, count = chunk->count;
    struct reading *reading = drawing->reading;
    const struct request *request = reading->request;
    struct pick picks[MOST_PICKS];
    float leaves[MOST_PICKS];
    bool good[MOST_PICKS], plain = request_is_plain(reading->storage, request);
    enum outcome outcome = draw_picks(drawing, picks, leaves, count, !plain);
    if (outcome != DONE) {
        return outcome;
    }
    CRASH_POINT("sample.drawn");
    memset(good, true, count);
    gather_picks(reading, picks, index, count, good);
    CRASH_POINT("sample.copied");
    if (reading->effort->failure) {
        return reading->effort->failure;
    }
    for (size_t i = 0; reading->mutable && i < count; i++) {
        if (picks[i].contended) {
            return CONTENDED;
        }
    }
    bool settled = !reading->decoder;
    settled &= keep_intact(reading, picks, count, good);
    for (size_t i = 0; !settled && i < count; i++) {
        outcome = good[i] ? outcome_of(reading, &picks[i])
                          : redraw(drawing, &picks[i], &leaves[i], index + i);
        if (outcome != DONE) {
            return outcome;
        }
    }
    int64_t *restrict ids = request->ids + index;
    for (size_t i = 0; i < count; i++) {
        ids[i] = id_of(reading->storage, picks[i].row);
    }
    if (request->weights) {
        memcpy(request->weights + index, leaves, count * sizeof *leaves);
    }
    if (request->discounts) {
        give_discounts(request->discounts + index, request->gamma, picks, count);
    }
    if (request->mask && !request->length) {
        give_masks(request->mask + index * request->n_step, request->n_step, picks, count);
    }
    return DONE;
}

/* Fills the request's items from `first` up to `end`. */
static enum outcome sample_items(struct drawing *drawing, size_t first, size_t end) {
    enum outcome outcome = DONE;
    for (size_t index = first; outcome == DONE && index < end; index += MOST_PICKS) {
        struct chunk chunk = {drawing, index, MIN(MOST_PICKS, end - index)};
        outcome = readers_run(&drawing->reading->storage->readers, sample_chunk, &chunk);
    }
    return outcome;
}

enum outcome sample_rows(struct storage *storage, const struct request *request,
                         const struct segment *segments, size_t count, uint64_t seed,
                         struct effort *effort) {
    struct reading reading;
    struct drawing drawing;
    enum outcome outcome =
        drawing_open(&drawing, &reading, storage, request, seed, effort) ? DONE : NO_MEMORY;
    for (size_t i = 0; outcome == DONE && i < count;) {
        size_t first = segments[i].first, end = first;
        for (; i < count && segments[i].first == end; i++) {
            end += segments[i].count;
        }
        outcome = sample_items(&drawing, first, end);
    }
    outcome = effort->failure ? effort->failure : outcome;
    drawing_close(&drawing);
    for (size_t i = 0; outcome == DONE && request->weights && i < count; i++) {
        priority_weigh(request->weights + segments[i].first, segments[i].count,
                       (float)request->beta);
    }
    return outcome;
}

/* Whether the row with that id can be sampled. If so, the pick has its extent. */
static inline bool pick_by_id(struct reading *reading, int64_t given, struct pick *pick) {
    int64_t id = own_id(reading->storage, given);
    if (id < 0) {
        return false;
    }
    *pick = (struct pick){.row = row_of_id(reading->storage, (uint64_t)id), .ahead = 1};
    picks_place(reading->storage, pick, 1);
    return view_has(reading, pick->row) && !row_was_retired(reading, pick->row) &&
           (request_is_plain(reading->storage, reading->request)
                ? row_is_usable(reading, pick->row, true)
                : window_resolve(reading, pick));
}

struct fetching {
    struct reading *reading;
    volatile size_t next, found;
};

/* Copies the rows of the next `count` ids as a sample's are copied. False if any of them changed
 * meanwhile, and then none counts. */
static bool fetch_together(struct fetching *fetching, size_t count) {
    struct reading *reading = fetching->reading;
    int64_t *all_ids = reading->request->ids, ids[MOST_PICKS];
    struct pick picks[MOST_PICKS];
    bool good[MOST_PICKS];
    size_t found = 0;
    for (size_t i = fetching->next, end = i + count; may_scan_on_disk(reading) && i < end; i++) {
        int64_t id = own_id(reading->storage, all_ids[i]);
        if (id >= 0) {
            window_foresee(reading, row_of_id(reading->storage, (uint64_t)id));
        }
    }
    for (size_t i = fetching->next, end = i + count; i < end; i++) {
        ids[found] = all_ids[i];
        found += pick_by_id(reading, all_ids[i], &picks[found]);
    }
    CRASH_POINT("sample.found");
    memset(good, true, found);
    gather_picks(reading, picks, fetching->found, found, good);
    if (reading->effort->failure || !keep_intact(reading, picks, found, good)) {
        return false;
    }
    for (size_t i = 0; (reading->mutable || reading->decoder) && i < found; i++) {
        if (outcome_of(reading, &picks[i]) != DONE) {
            return false;
        }
    }
    memcpy(all_ids + fetching->found, ids, found * sizeof *ids);
    fetching->found += found;
    fetching->next += count;
    return true;
}

static enum outcome fetch_singly(struct fetching *fetching, size_t count) {
    struct reading *reading = fetching->reading;
    int64_t *ids = reading->request->ids;
    enum outcome outcome = DONE;
    for (; outcome == DONE && count--; fetching->next++) {
        struct pick pick;
        bool found = pick_by_id(reading, ids[fetching->next], &pick);
        if (found) {
            gather_pick(reading, &pick, fetching->found);
        }
        if (reading->effort->failure) {
            return reading->effort->failure;
        }
        if (found && window_is_intact(reading->storage, &pick)) {
            outcome = outcome_of(reading, &pick);
            ids[fetching->found++] = ids[fetching->next];
        }
    }
    return outcome;
}

static enum outcome fetch_some(void *context) {
    struct fetching *fetching = context;
    struct reading *reading = fetching->reading;
    const struct request *request = reading->request;
    /* The monitor waits for reads in flight before it frees memory, so each read is kept short. */
    size_t per_read = reading->storage->elastic ? 16 * MOST_PICKS : request->count;
    size_t end = MIN(fetching->next + per_read, request->count);
    size_t together = reading->threads > 1 || reading->storage->cached
                          ? MOST_PICKS
                          : MIN(MOST_PICKS, 1 + FETCHED_TOGETHER_BYTES / reading->work_per_pick);
    enum outcome outcome = view_refresh(reading) ? DONE : CORRUPT;
    while (outcome == DONE && fetching->next < end) {
        size_t count = MIN(together, end - fetching->next);
        outcome = fetch_together(fetching, count) ? DONE : fetch_singly(fetching, count);
    }
    return outcome;
}

enum outcome fetch_rows(struct storage *storage, const struct request *request, size_t *found,
                        struct effort *effort) {
    struct reading reading;
    struct drawing drawing;
    if (!drawing_open(&drawing, &reading, storage, request, 0, effort)) {
        drawing_close(&drawing);
        return NO_MEMORY;
    }
    struct fetching fetching = {.reading = &reading};
    enum outcome outcome = DONE;
    while (outcome == DONE && fetching.next < request->count) {
        outcome = readers_run(&storage->readers, fetch_some, &fetching);
    }
    *found = fetching.found;
    /* The caller tries again with the same array, which must name no row twice. */
    for (size_t moved = *found; outcome != DONE && moved < fetching.next; moved++) {
        request->ids[moved] = -1;
    }
    drawing_close(&drawing);
    return outcome;
}

struct choosing {
    struct drawing *drawing;
    struct candidate *episode;
};

static enum outcome choose_episode(void *context) {
    const struct choosing *choosing = context;
    const struct storage *storage = choosing->drawing->reading->storage;
    struct pick pick;
    enum outcome outcome = draw_picks(choosing->drawing, &pick, NULL, 1, true);
    if (outcome != DONE) {
        return outcome;
    }
    *choosing->episode = (struct candidate){(uint64_t)id_of(storage, pick.row), pick.ahead};
    return window_is_intact(storage, &pick) ? DONE : OVERTAKEN;
}

enum outcome sample_episodes(struct storage *storage, uint64_t seed, size_t min_steps,
                             struct candidate *episodes, size_t *count, struct effort *effort) {
    struct request request = {.count = 1, .n_step = 1, .whole_episodes = true};
    struct reading reading;
    struct drawing drawing;
    enum outcome outcome =
        drawing_open(&drawing, &reading, storage, &request, seed, effort) ? DONE : NO_MEMORY;
    size_t made = 0;
    for (size_t steps = 0; outcome == DONE && made < *count && steps < min_steps; made++) {
        drawing.random = scramble(seed + made);
        drawing.rejected = 0;
        struct choosing choosing = {&drawing, &episodes[made]};
        outcome = readers_run(&storage->readers, choose_episode, &choosing);
        steps += outcome == DONE ? episodes[made].steps : 0;
    }
    drawing_close(&drawing);
    *count = made;
    return effort->failure ? effort->failure : outcome;
}
