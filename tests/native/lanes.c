/* A row is an observation, its next one and an end flag, and all follow from its position. */
#include "harness.h"

#include "append.h"
#include "blocks.h"
#include "priority.h"
#include "random.h"
#include "row_scan.h"
#include "sample.h"

#define WORDS 9
#define OBS_BYTES (WORDS * sizeof(uint32_t))
#define MOST_ADDED 4096
#define SAMPLED 64

struct record {
    uint32_t obs[WORDS], next_obs[WORDS], ends;
};

struct bench {
    struct storage storage;
    struct column columns[3];
    struct check checks[2];
    struct checklist row_checks, final_checks;
    struct leaf_cursor leaf_cursors[2];
    struct writer {
        struct bench *bench;
        struct appender appender;
        struct record *rows;
        uint8_t *valid;
        uint64_t end;
    } writers[2];
    bool prioritized;
    word samples, finished; /* relaxed, so that they order nothing for ThreadSanitizer */
};

static bool is_valid(uint64_t position) {
    return scramble(position + 1) % 11;
}

static bool is_poisoned(uint64_t position) {
    return scramble(position + 1) % 29 == 0;
}

static bool jumps_after(uint64_t position) {
    return scramble(position + 1) % 7 == 0;
}

static struct record row_for(uint64_t position) {
    struct record row = {.ends = scramble(position + 1) % 3 == 0};
    for (uint32_t w = 0; w < WORDS; w++) {
        row.obs[w] = (uint32_t)position + w;
        row.next_obs[w] =
            (uint32_t)position + w + (row.ends || jumps_after(position) ? 1u << 28 : 1);
    }
    row.obs[4] = is_poisoned(position) ? NAN_BITS : row.obs[4];
    row.next_obs[4] = is_poisoned(position + 1) ? NAN_BITS : row.next_obs[4];
    return row;
}

#define COLUMN(bytes, width_, offset_, source_, frames_, role_, in_row_, is_float_)                \
    (struct column) {                                                                              \
        .size = bytes, .width = width_, .offset = offset_, .source = source_, .frames = frames_,   \
        .role = role_, .in_row = in_row_, .is_float = is_float_, .checked = true                   \
    }

#define FINAL_ROOM (OBS_BYTES + 4)

static void reserve_all(struct pool *pool) {
    pool->reserved = scratch((pool->count / 64 + 1) * sizeof(word));
    for (size_t index = 0; index < pool->count; index++) {
        count_up(&pool->reserved[index / 64], UINT64_C(1) << index % 64);
    }
}

/* With room for `finals`, next observations are stored once, and rows go when that is used up. */
static struct bench *new_bench(size_t lanes, size_t lane_rows, size_t block_rows, size_t finals) {
    size_t blocks = (lane_rows - 1) / block_rows + 2 * lanes, capacity = blocks * block_rows;
    struct bench *bench = scratch(sizeof *bench);
    size_t row_bytes = finals ? OBS_BYTES + 4 : sizeof(struct record);
    bench->columns[0] = COLUMN(OBS_BYTES, 4, 0, 0, 1, ROLE_FIRST, true, true);
    bench->columns[1] =
        COLUMN(OBS_BYTES, 4, finals ? 0 : OBS_BYTES, 0, 1, ROLE_NEXT, !finals, true);
    bench->columns[1].compared = finals;
    bench->columns[2] = COLUMN(4, 4, row_bytes - 4, 2, 1, ROLE_END_FLAG, true, false);
    bench->checks[0] = (struct check)FINITE_FLOATS(0, row_bytes / 4);
    bench->checks[1] = (struct check)FINITE_FLOATS(0, WORDS);
    bench->row_checks = (struct checklist){1, 1, &bench->checks[0], &bench->checks[0]};
    bench->final_checks = (struct checklist){1, 1, &bench->checks[1], &bench->checks[1]};
    bench->storage = (struct storage){
        .lane_count = lanes,
        .envs = 1,
        .row_bytes = row_bytes,
        .plain_row_bytes = row_bytes,
        .plain_final_bytes = finals ? OBS_BYTES : 0,
        .final_bytes = finals ? OBS_BYTES : 0,
        .column_count = 3,
        .most_frames = 1,
        .columns = bench->columns,
        .episodic = true,
        .compares = finals,
        .row_checks = &bench->row_checks,
        .final_checks = &bench->final_checks,
        .borrowed_checks = &bench->final_checks,
        .leaf_cursors = bench->leaf_cursors,
        .control = scratch(CONTROL_WORD_COUNT * sizeof(word)),
        .findings = scratch(sizeof(struct findings)),
        .lanes = scratch(2 * sizeof(struct lane)),
        .rows = scratch(capacity * row_bytes),
        .log = scratch(finals * FINAL_ROOM),
        .pending = scratch(4 * (sizeof(struct pending) + CACHE_LINE)),
        .nothing = scratch(row_bytes),
        .elastic = finals,
        .flags = scratch(capacity),
        .verdicts = scratch(capacity),
        .final_offsets = scratch(capacity * sizeof(word)),
        .log_blocks = scratch(finals * sizeof(struct log_block)),
        .first_priorities = scratch(capacity * sizeof(float)),
        .alpha = 1,
        .tree_mutex = PTHREAD_MUTEX_INITIALIZER,
    };
    tree_init(&bench->storage.tree, scratch((2 * capacity + 32) * sizeof(float)), capacity);
    store_relaxed(&bench->storage.findings->words[GUARD_MODE], GUARD_QUARANTINE);
    storage_set_geometry(
        &bench->storage,
        &(struct geometry){lane_rows, block_rows, blocks, blocks, FINAL_ROOM, finals, finals, 1},
        NULL, true);
    reserve_all(&bench->storage.block_pool);
    reserve_all(&bench->storage.log_pool);
    struct pool *pool = &bench->storage.block_pool;
    pool->units = scratch(blocks * sizeof(struct block));
    tables_open(&pool->tables, scratch(pool->tables.bytes));
    storage_open_pools(&bench->storage, -1); /* so every holder counts as alive */
    for (size_t lane = 0; lane < bench->storage.lane_count; lane++) {
        struct writer *writer = &bench->writers[lane];
        writer->bench = bench;
        writer->rows = scratch(MOST_ADDED * sizeof(struct record));
        writer->valid = scratch(MOST_ADDED);
        CHECK(appender_init(&writer->appender, &bench->storage, lane, lane + 1, NULL));
    }
    return bench;
}

static void free_bench(struct bench *bench) {
    for (size_t lane = 0; lane < bench->storage.lane_count; lane++) {
        appender_free(&bench->writers[lane].appender);
    }
}

static void add(struct writer *writer, size_t count) {
    struct record *rows = writer->rows;
    for (size_t i = 0; i < count; i++, writer->end++) {
        rows[i] = row_for(writer->end);
        writer->valid[i] = is_valid(writer->end);
    }
    struct source sources[] = {{(char *)rows->obs, sizeof *rows},
                               {(char *)rows->next_obs, sizeof *rows},
                               {(char *)&rows->ends, sizeof *rows}};
    struct addition addition = {.count = count, .sources = sources, .valid = writer->valid};
    size_t added = 0;
    CHECK(append_rows(&writer->bench->storage, &writer->appender, &addition, &added) == DONE);
}

static bool sample_and_check(struct bench *bench, uint64_t seed) {
    struct record rows[SAMPLED];
    int64_t ids[SAMPLED];
    float weights[SAMPLED];
    struct target targets[] = {{(char *)rows->obs, sizeof *rows, false},
                               {(char *)rows->next_obs, sizeof *rows, false},
                               {(char *)&rows->ends, sizeof *rows, false}};
    struct request request = {.count = SAMPLED, .n_step = 1, .targets = targets, .ids = ids};
    request.weights = bench->prioritized ? weights : NULL;
    enum outcome outcome = sample_rows(&bench->storage, &request, &(struct segment){0, SAMPLED}, 1,
                                       seed, &(struct effort){0});
    CHECK(outcome != CORRUPT);
    for (size_t i = 0; outcome == DONE && i < SAMPLED; i++) {
        uint64_t position = (uint64_t)ids[i] / bench->storage.lane_count;
        struct record wanted = row_for(position);
        CHECK(memcmp(&rows[i], &wanted, sizeof wanted) == 0);
        CHECK(is_valid(position) && !is_poisoned(position) && !is_poisoned(position + 1));
    }
    return outcome == DONE;
}

static struct span checked_counts(struct bench *bench) {
    struct lane_counts counts;
    uint64_t invalid = 0;
    CHECK(count_lane(&bench->storage, 0, &counts));
    for (uint64_t position = counts.span.oldest; position < counts.span.end; position++) {
        invalid += !is_valid(position);
    }
    CHECK(counts.invalid_ever - counts.invalid_gone == invalid);
    return counts.span;
}

/* The largest additions are written around the cache. */
void lane_counts_match_its_rows(void) {
    struct bench *bench = new_bench(1, 20001, 5000, 0);
    for (uint64_t round = 0, chance = 2; round < 40; round++) {
        add(bench->writers, round % 2 ? MOST_ADDED : 8 + random_below(&chance, 300));
        struct span span = checked_counts(bench);
        CHECK(span.end == bench->writers->end && span.end - span.oldest == MIN(span.end, 20001));
        for (uint64_t position = span.end - 8; position < span.end; position++) {
            struct record wanted = row_for(position);
            CHECK(!memcmp(row_at(&bench->storage, locate(&bench->storage, 0, position)), &wanted,
                          sizeof wanted));
        }
        CHECK(sample_and_check(bench, round));
    }
    free_bench(bench);
}

void rows_go_with_their_finals(void) {
    struct bench *bench = new_bench(1, 200, 7, 16);
    size_t sampled = 0;
    for (uint64_t round = 0, chance = 3; round < 500; round++) {
        add(bench->writers, 1 + random_below(&chance, 40));
        struct span span = checked_counts(bench);
        size_t finals = 0;
        for (uint64_t position = span.oldest; position < span.end; position++) {
            bool breaks =
                position + 1 < span.end && (!is_valid(position + 1) || jumps_after(position));
            finals += (row_for(position).ends || breaks) && is_valid(position);
        }
        CHECK(span.oldest ? finals == 16 : finals <= 16);
        sampled += sample_and_check(bench, round);
    }
    CHECK(sampled > 490);
    free_bench(bench);
}

static void *read_until_finished(void *argument) {
    struct bench *bench = argument;
    for (uint64_t seed = (uintptr_t)&seed; !load_relaxed(&bench->finished); seed++) {
        if (!sample_and_check(bench, seed) || count_up(&bench->samples, 1) % 16 == 0) {
            sched_yield();
        }
        checked_counts(bench);
    }
    return NULL;
}

static void *guard_until_finished(void *argument) {
    struct bench *bench = argument;
    for (size_t scanned; !load_relaxed(&bench->finished); sched_yield()) {
        CHECK(scan_ahead(&bench->storage, 4096, &scanned) == DONE);
    }
    return NULL;
}

static void with_readers_and_guard(struct bench *bench, void (*write)(struct bench *)) {
    pthread_t threads[] = {start(read_until_finished, bench), start(read_until_finished, bench),
                           start(guard_until_finished, bench)};
    write(bench);
    store_relaxed(&bench->finished, true);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        pthread_join(threads[i], NULL);
    }
    free_bench(bench);
}

/* It waits after each addition, since the next claim would publish those rows as well. */
static void write_one_lap(struct bench *bench) {
    while (bench->writers->end + 20 <= 400) {
        add(bench->writers, 20);
        for (uint64_t seen = load_relaxed(&bench->samples);
             load_relaxed(&bench->samples) < seen + 4;) {
            sched_yield();
        }
    }
}

void committed_rows_are_visible(void) {
    for (int variant = 0; variant < 8; variant++) {
        struct bench *bench = new_bench(variant & 4 ? 2 : 1, 400, 16, variant & 1 ? 400 : 0);
        bench->prioritized = variant & 2;
        with_readers_and_guard(bench, write_one_lap);
    }
}

static void *lap_lane(void *argument) {
    struct writer *writer = argument;
    for (uint64_t chance = 4;
         load_relaxed(&writer->bench->samples) < 4000 || writer->end < 200000;) {
        add(writer, 1 + random_below(&chance, 30));
    }
    return NULL;
}

static void write_many_laps(struct bench *bench) {
    if (bench->storage.lane_count == 1) {
        lap_lane(bench->writers);
        return;
    }
    pthread_t rival = start(lap_lane, &bench->writers[1]);
    lap_lane(bench->writers);
    pthread_join(rival, NULL);
}

void lapped_readers_see_whole_rows(void) {
    for (int variant = 0; variant < 8; variant++) {
        struct bench *bench = new_bench(variant & 4 ? 2 : 1, 301, 7, variant & 1 ? 64 : 0);
        bench->prioritized = variant & 2;
        with_readers_and_guard(bench, write_many_laps);
    }
}
