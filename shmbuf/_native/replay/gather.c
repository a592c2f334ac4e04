#include "gather.h"

#include "../kernels/copy.h"
#include "../kernels/stream.h"
#include "../memory/sigbus.h"
#include "../workers.h"
#include "draw.h"
#include "window_copy.h"

#include <string.h>

/* Rows are copied a block at a time, field by field, with this much on its way from memory. */
#define BLOCK_ROWS 32
#define BLOCK_BYTES 65536
#define STREAMED_BLOCK_BYTES 16384
#define LEAST_CALL_BYTES 2048 /* of one part of a block, where a row has very many */
#define AHEAD_BYTES 8192
#define LEAST_STREAMED_PART 256
#define LEAST_STREAMED_BYTES ((size_t)1 << 20)
#define MOST_STREAMS 32
#define WINDOWS_AHEAD 4
#define MOST_PREFETCHED_STEPS 16
/* Copying less than this takes no longer than waking another thread. */
#define LEAST_TASK_BYTES ((size_t)32 << 10)
#define TASKS_PER_THREAD 2
#define DISK_WORK_BYTES 8192 /* a copy that takes as long as a system call */

/* A sample is copied in parts: whole rows if it is packed, and otherwise each column. */
struct part {
    char *to;
    ptrdiff_t stride;
    size_t offset, size;
    bool streamed;
};

static struct part part_of(const struct reading *reading, size_t number, size_t index,
                           bool packed) {
    const struct storage *storage = reading->storage;
    const struct request *request = reading->request;
    struct part part = {request->packed, (ptrdiff_t)storage->row_bytes, 0, storage->row_bytes,
                        false};
    if (!packed) {
        part = (struct part){request->targets[number].data, request->targets[number].stride,
                             storage->columns[number].offset, storage->columns[number].size, false};
    }
    part.to += (ptrdiff_t)index * part.stride;
    part.streamed = part.size >= LEAST_STREAMED_PART &&
                    request->count * part.size >= LEAST_STREAMED_BYTES &&
                    part.stride == (ptrdiff_t)part.size && number < MOST_STREAMS;
    return part;
}

static inline struct row last_step(const struct storage *storage, const struct pick *pick) {
    return row_plus(storage, pick->row, (pick->ahead - 1) * storage->envs);
}

/* Asks for just the bytes that the window's columns need, since memory limits such a sample. */
static inline void prefetch_steps(const struct reading *reading, const struct pick *pick,
                                  const char *first, const char *last) {
    const struct storage *storage = reading->storage;
    prefetch_stretch(first, reading->wanted);
    if (pick->ahead > 1) {
        for (size_t k = 1; k < MIN(pick->ahead - 1, MOST_PREFETCHED_STEPS); k++) {
            prefetch_stretch(pick_step_at(storage, pick, k), reading->of_every_step);
        }
        prefetch_stretch(last, reading->of_last_step);
    }
    if (reading->borrows) {
        prefetch_stretch(pick_step_at(storage, pick, pick->ahead), reading->wanted);
    }
}

/* One thread's picks, while they are copied column by column. */
struct columns {
    struct reading *reading;
    struct pick *picks;
    size_t index, count;
    bool packed, n_step, sums_finite;
    size_t block;
    /* Large samples are streamed, and each part then prefetches its own bytes of the next block. */
    bool streaming;
    size_t prefetched;
    const char *firsts[MOST_PICKS], *lasts[MOST_PICKS];
    struct stream streams[MOST_STREAMS];
};

static inline void prefetch_picks(struct columns *all, size_t end) {
    const struct reading *reading = all->reading;
    const struct stretch wanted = reading->wanted;
    /* Rows from disk have just been read, and finding their later steps would cost a search. */
    bool one_row = reading->storage->scratch || (!all->n_step && !reading->borrows);
    size_t i = all->prefetched;
    for (end = MIN(end, all->count); i < end; i++) {
        if (one_row) {
            prefetch_stretch(all->firsts[i], wanted);
        } else {
            prefetch_steps(reading, &all->picks[i], all->firsts[i],
                           all->n_step ? all->lasts[i] : NULL);
        }
    }
    all->prefetched = i;
}

static void prefetch_every_step(const struct columns *all, const struct column *column,
                                size_t first, size_t end) {
    const struct storage *storage = all->reading->storage;
    for (const struct pick *pick = all->picks + first; pick < all->picks + end; pick++) {
        for (size_t k = 0; k < pick->ahead; k++) {
            prefetch_line(pick_step_at(storage, pick, k) + column->offset);
        }
    }
}

/* Copies one part of the block of rows from `first` on. */
static inline void copy_part(struct columns *all, size_t number, size_t first) {
    const struct storage *storage = all->reading->storage;
    const struct column *column = &storage->columns[number];
    size_t block = all->block, rows = MIN(block, all->count - first);
    size_t with_later = all->streaming ? MIN(2 * block, all->count - first) : rows;
    if (all->n_step && all->reading->request->targets[number].along) {
        prefetch_every_step(all, column, first, first + rows);
        windows_copy_along(all->reading, number, all->picks + first, all->index + first, rows);
        return;
    }
    if (all->n_step && column->role == ROLE_REWARD) {
        prefetch_every_step(all, column, first + rows, first + with_later);
        all->sums_finite &=
            windows_sum_rewards(all->reading, number, all->picks + first, all->index + first, rows);
        return;
    }
    struct part part = part_of(all->reading, number, all->index + first, all->packed);
    const char *nexts[2 * BLOCK_ROWS];
    const char **from =
        (all->n_step && column->role != ROLE_FIRST ? all->lasts : all->firsts) + first;
    if (!column->in_row) {
        for (size_t i = 0; i < with_later; i++) {
            nexts[i] = value_of(storage, column, last_step(storage, &all->picks[first + i])).at;
        }
        from = nexts;
        part.offset = 0;
    }
    if (!part.streamed) {
        for (size_t i = rows; part.size && i < with_later; i++) {
            prefetch_row(from[i] + part.offset, part.size);
        }
        copy_gathered(part.to, part.stride, from, part.offset, part.size, rows);
        return;
    }
    struct stream *stream = &all->streams[number];
    if (first == 0) {
        stream_open(stream, part.to);
    }
    for (size_t i = 0; i < rows; i++) {
        const char *later = i + block < with_later ? from[i + block] + part.offset : NULL;
        stream_write_ahead(stream, from[i] + part.offset, part.size, later);
    }
    if (first + rows == all->count) {
        stream_close(stream);
    }
}

/* Rows that the guard has not reached are scanned here, while they are in the cache. False if it
 * stopped because some picks may have lost their memory. */
static bool copy_columns(struct reading *reading, struct pick *picks, size_t index, size_t count,
                         bool *clean) {
    const struct storage *storage = reading->storage;
    const struct request *request = reading->request;
    bool plain = request_is_plain(storage, request);
    struct columns all; /* its arrays are too large to clear */
    all.reading = reading;
    all.picks = picks;
    all.index = index;
    all.count = count;
    all.packed = plain && request->packed;
    all.n_step = request->n_step > 1;
    all.sums_finite = true;
    all.streaming = false;
    all.prefetched = 0;
    size_t parts = all.packed ? 1 : storage->column_count, size = reading->wanted.size;
    for (size_t p = 0; p < MIN(parts, MOST_STREAMS); p++) {
        all.streaming |= request->targets[p].data && part_of(reading, p, 0, all.packed).streamed;
    }
    size_t block = all.streaming ? STREAMED_BLOCK_BYTES / size : BLOCK_BYTES / size;
    all.block = block = MIN(MAX(MAX(block, LEAST_CALL_BYTES * parts / size), 1), BLOCK_ROWS);
    size_t ahead = MAX(AHEAD_BYTES / (size + CACHE_LINE), block);
    size_t per_part = (block + parts - 1) / parts;
    for (size_t i = 0; i < count; i++) {
        all.firsts[i] = picks[i].nearby ? picks[i].bytes : row_at(storage, picks[i].row);
    }
    for (size_t i = 0; all.n_step && i < count; i++) {
        all.lasts[i] = pick_step_at(storage, &picks[i], picks[i].ahead - 1);
    }
    prefetch_picks(&all, block);
    for (size_t first = 0; first < count; first += block) {
        if (view_is_stale(reading)) {
            fence_streaming();
            return false;
        }
        for (size_t p = 0; p < parts; p++) {
            /* A burst of prefetches stalls the core, so they are spread among the parts. */
            if (!all.streaming) {
                prefetch_picks(&all, first + ahead + MIN((p + 1) * per_part, block));
            }
            if (request->targets[p].data) {
                copy_part(&all, p, first);
            }
        }
        for (size_t i = first; plain && reading->withholding && i < MIN(first + block, count);
             i++) {
            clean[i] = row_is_usable(reading, picks[i].row, true);
        }
    }
    for (size_t i = 0; !all.sums_finite && i < count; i++) {
        window_copy(reading, &picks[i], index + i);
    }
    return true;
}

/* Whether the window's memory has been freed, as while this reader was stopped. Touching it would
 * allocate those pages again. */
static bool window_was_retired(const struct reading *reading, const struct pick *pick) {
    if (!view_is_stale(reading)) {
        return false;
    }
    struct steps steps = window_steps(reading, pick);
    return !steps_are_whole(reading->storage, steps.first, steps.count);
}

static void copy_windows(struct reading *reading, struct pick *picks, size_t index, size_t count,
                         bool *clean) {
    bool scan = reading->withholding && request_is_plain(reading->storage, reading->request);
    for (size_t i = 0, prefetched = 0; i < count; i++) {
        for (; prefetched < MIN(i + WINDOWS_AHEAD, count); prefetched++) {
            window_prefetch(reading, &picks[prefetched]);
        }
        if (reading->decoder && i + 1 < count && !view_is_stale(reading)) {
            window_prefetch_entries(reading, &picks[i + 1]);
        }
        if (window_was_retired(reading, &picks[i])) {
            clean[i] = false;
            continue;
        }
        window_copy(reading, &picks[i], index + i);
        if (picks[i].contended) {
            return; /* which fails the whole sample */
        }
        clean[i] = !scan || row_is_usable(reading, picks[i].row, true);
    }
}

struct gathering {
    const struct reading *reading;
    struct pick *picks;
    size_t index, count, tasks;
    bool *clean;
    bool from_disk;
    word failure; /* of any thread's read */
};

/* One thread's share. */
struct task {
    struct reading reading;
    struct pick *picks;
    size_t index, count;
    bool *clean;
};

static void copy_task(void *context) {
    struct task *task = context;
    struct reading *reading = &task->reading;
    if (!reading->by_column ||
        !copy_columns(reading, task->picks, task->index, task->count, task->clean)) {
        copy_windows(reading, task->picks, task->index, task->count, task->clean);
    }
}

static struct steps steps_of_pick(void *context, size_t item) {
    const struct task *task = context;
    return window_steps(&task->reading, &task->picks[item]);
}

static enum outcome copy_some(void *context, struct storage *storage, size_t first, size_t end) {
    const struct task *all = context;
    struct task some = {all->reading, all->picks + first, all->index + first, end - first,
                        all->clean + first};
    some.reading.storage = storage;
    memset(some.clean, true, some.count);
    picks_place(storage, some.picks, some.count);
    copy_task(&some);
    return DONE;
}

/* Each thread has a reading of its own. Its scans are part of the copy, so they cost no effort. A
 * thread cannot abandon the others' work, so it leaves its own picks to be drawn again. */
static void gather_part(void *context, size_t thread, size_t task) {
    struct gathering *all = context;
    const struct readers *readers = &all->reading->storage->readers;
    size_t first = all->count * task / all->tasks, end = all->count * (task + 1) / all->tasks;
    struct task own = {*all->reading, all->picks + first, all->index + first, end - first,
                       all->clean + first};
    own.reading.effort = &(struct effort){0};
    own.reading.decoder = own.reading.decoder ? own.reading.decoder + thread : NULL;
    own.reading.has_bytes = true;
    if (all->from_disk) {
        enum outcome outcome = disk_read(
            own.reading.storage, &(struct row_task){own.count, steps_of_pick, copy_some, &own},
            thread ? own.reading.effort : all->reading->effort);
        if (outcome != DONE) {
            store_relaxed(&all->failure, outcome);
        }
    } else if (!survive_sigbus(all->tasks > 1 ? readers->file : NULL, readers->file_size, copy_task,
                               &own)) {
        fence_streaming();
        memset(own.clean, false, own.count);
    }
}

/* From disk each thread has one task, so that all the reads are asked for at once. */
static void share_out(struct gathering *all) {
    const struct reading *reading = all->reading;
    size_t threads = reading->threads,
           work = reading->work_per_pick + all->from_disk * DISK_WORK_BYTES;
    size_t tasks = threads > 1 ? all->count * work / LEAST_TASK_BYTES : 1;
    tasks = MIN(tasks, all->from_disk ? threads : TASKS_PER_THREAD * threads);
    all->tasks = MAX(MIN(tasks, all->count), 1);
    if (all->from_disk && all->tasks > 1) {
        effort_turns_long(reading->effort);
    }
    workers_run(threads, all->tasks, gather_part, all);
}

static bool views_are_cached(const struct reading *reading) {
    bool all = true;
    for (size_t lane = 0; all && lane < reading->storage->lane_count; lane++) {
        all = row_is_cached(reading->storage, lane, reading->views[lane].span.oldest);
    }
    return all;
}

/* While the cache has every row, no pick needs a look of its own. */
static enum outcome gather_from_cache(void *context) {
    struct gathering *all = context;
    if (!views_are_cached(all->reading)) {
        return OVERTAKEN;
    }
    CRASH_POINT("disk.all_cached");
    share_out(all);
    return views_are_cached(all->reading) ? DONE : OVERTAKEN;
}

void gather_picks(struct reading *reading, struct pick *picks, size_t index, size_t count,
                  bool *clean) {
    const struct storage *storage = reading->storage;
    struct gathering all = {reading, picks, index, count, .clean = clean};
    if (storage->cached &&
        readers_run_counted(&storage->readers, gather_from_cache, &all) == DONE) {
        return;
    }
    all.from_disk = storage->cached;
    share_out(&all);
    if (load_relaxed(&all.failure)) {
        reading->effort->failure = (enum outcome)load_relaxed(&all.failure);
    }
}

static enum outcome copy_pick(void *context, struct storage *storage, size_t first, size_t end) {
    struct task *task = context;
    task->reading.storage = storage;
    window_copy(&task->reading, task->picks, task->index);
    return DONE;
}

void gather_pick(struct reading *reading, struct pick *pick, size_t index) {
    struct task task = {*reading, pick, .index = index};
    disk_read(reading->storage, &(struct row_task){1, steps_of_pick, copy_pick, &task},
              reading->effort);
}
