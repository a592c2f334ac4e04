#include "gather.h"

#include "../kernels/copy.h"
#include "../kernels/stream.h"
#include "../workers.h"
#include "draw.h"
#include "window_copy.h"

/* Rows are copied a block at a time, field by field, with this much on its way from memory. */
#define BLOCK_ROWS 32
#define BLOCK_BYTES 65536
#define AHEAD_BYTES 8192
#define LEAST_STREAMED_PART 256
#define LEAST_STREAMED_BYTES ((size_t)1 << 20)
#define MOST_STREAMS 32
#define WINDOWS_AHEAD 4
/* Less than this is copied before another thread has heard of it. */
#define LEAST_TASK_BYTES ((size_t)32 << 10)
#define TASKS_PER_THREAD 2

/* A sample is copied in parts: whole rows if it is packed, and otherwise each column. */
struct part {
    char *to;
    ptrdiff_t stride;
    size_t offset, size;
    bool streamed;
};

static struct part part_of(const struct reading *reading, size_t number, size_t index,
                           bool packed) {
    const struct store *store = reading->store;
    const struct request *request = reading->request;
    struct part part = {request->packed, (ptrdiff_t)store->row_bytes, 0, store->row_bytes, false};
    if (!packed) {
        part = (struct part){request->targets[number].data, request->targets[number].stride,
                             store->columns[number].offset, store->columns[number].size, false};
    }
    part.to += (ptrdiff_t)index * part.stride;
    part.streamed = part.size >= LEAST_STREAMED_PART &&
                    request->count * part.size >= LEAST_STREAMED_BYTES &&
                    part.stride == (ptrdiff_t)part.size && number < MOST_STREAMS;
    return part;
}

static inline struct row last_step(const struct store *store, const struct pick *pick) {
    return row_plus(store, pick->row, (pick->ahead - 1) * store->envs);
}

/* A few steps of one env in small rows are few lines more than their first and last. */
static inline void prefetch_steps(const struct reading *reading, const struct pick *pick,
                                  const char *first) {
    const struct store *store = reading->store;
    if (store->envs == 1 && store->row_bytes <= 4 * CACHE_LINE) {
        size_t steps = pick->ahead - 1 + (store->final_bytes != 0);
        steps = MIN(steps, contiguous_rows(store, pick->row) - 1);
        prefetch_row(first + reading->first_byte, steps * store->row_bytes + reading->byte_count);
    } else {
        window_prefetch(reading, pick);
    }
}

/* Rows that the guard has not reached are scanned here, while they are in the cache. */
static void copy_columns(struct reading *reading, struct pick *picks, size_t index, size_t count,
                         bool *clean) {
    const struct store *store = reading->store;
    const struct request *request = reading->request;
    size_t size = reading->byte_count, prefetched = 0;
    bool plain = request_is_plain(store, request), packed = plain && request->packed;
    bool n_step = request->n_step > 1, one_row = !n_step && !reading->borrows, sums_finite = true;
    size_t block = MIN(MAX(BLOCK_BYTES / size, 1), BLOCK_ROWS);
    size_t ahead = MAX(AHEAD_BYTES / (size + CACHE_LINE), block), first_byte = reading->first_byte;
    size_t part_count = packed ? 1 : store->column_count;
    size_t per_part = (block + part_count - 1) / part_count;
    const char *firsts[MOST_PICKS], *lasts[BLOCK_ROWS], *nexts[BLOCK_ROWS];
    struct stream streams[MOST_STREAMS];
    for (size_t i = 0; i < count; i++) {
        firsts[i] = row_at(store, picks[i].row.cell);
    }
    for (size_t first = 0; first < count; first += block) {
        size_t rows = MIN(block, count - first), end = first + rows;
        for (size_t i = 0; n_step && i < rows; i++) {
            lasts[i] = row_at(store, last_step(store, &picks[first + i]).cell);
        }
        for (size_t p = 0; p < part_count; p++) {
            const struct column *column = &store->columns[p];
            /* A burst of prefetches stalls the core, so they are spread among the parts. */
            size_t due = MIN(first + ahead + (p + 1) * per_part, MIN(end + ahead, count));
            for (; prefetched < due; prefetched++) {
                if (one_row) {
                    prefetch_row(firsts[prefetched] + first_byte, size);
                } else {
                    prefetch_steps(reading, &picks[prefetched], firsts[prefetched]);
                }
            }
            if (!packed && !request->targets[p].data) {
                continue;
            }
            if (n_step && column->role == ROLE_REWARD) {
                sums_finite &= windows_sum_rewards(reading, p, picks + first, index + first, rows);
                continue;
            }
            struct part part = part_of(reading, p, index + first, packed);
            const char **from = n_step && column->role != ROLE_FIRST ? lasts : firsts + first;
            if (!packed && !column->in_row) {
                for (size_t i = 0; i < rows; i++) {
                    nexts[i] = value_of(store, column, last_step(store, &picks[first + i])).at;
                }
                from = nexts;
                part.offset = 0;
            }
            if (!part.streamed) {
                copy_gathered(part.to, part.stride, from, part.offset, part.size, rows);
                continue;
            }
            if (first == 0) {
                stream_open(&streams[p], part.to);
            }
            for (size_t i = 0; i < rows; i++) {
                stream_write(&streams[p], from[i] + part.offset, part.size);
            }
            if (end == count) {
                stream_close(&streams[p]);
            }
        }
        for (size_t i = first; plain && reading->withholding && i < end; i++) {
            clean[i] = row_is_usable(reading, picks[i].row, true);
        }
    }
    for (size_t i = 0; !sums_finite && i < count; i++) {
        window_copy(reading, &picks[i], index + i);
    }
}

static void copy_windows(struct reading *reading, struct pick *picks, size_t index, size_t count,
                         bool *clean) {
    bool scan = reading->withholding && request_is_plain(reading->store, reading->request);
    for (size_t i = 0, prefetched = 0; i < count; i++) {
        for (; prefetched < MIN(i + WINDOWS_AHEAD, count); prefetched++) {
            window_prefetch(reading, &picks[prefetched]);
        }
        window_copy(reading, &picks[i], index + i);
        clean[i] = !scan || row_is_usable(reading, picks[i].row, true);
    }
}

struct gathering {
    const struct reading *reading;
    struct pick *picks;
    size_t index, count, tasks;
    bool *clean;
};

/* Each thread has a reading of its own. Its scans are part of the copy, so they cost no effort. */
static void gather_part(void *context, size_t thread, size_t task) {
    const struct gathering *all = context;
    struct reading own = *all->reading;
    size_t first = all->count * task / all->tasks, end = all->count * (task + 1) / all->tasks;
    own.effort = &(struct effort){0};
    own.decoder = own.decoder ? own.decoder + thread : NULL;
    (own.by_column ? copy_columns : copy_windows)(&own, all->picks + first, all->index + first,
                                                  end - first, all->clean + first);
}

void gather_picks(struct reading *reading, struct pick *picks, size_t index, size_t count,
                  bool *clean) {
    size_t threads = reading->threads;
    size_t tasks = threads > 1 ? count * reading->work_per_pick / LEAST_TASK_BYTES : 1;
    tasks = MAX(MIN(MIN(tasks, count), TASKS_PER_THREAD * threads), 1);
    struct gathering all = {reading, picks, index, count, tasks, clean};
    workers_run(threads, tasks, gather_part, &all);
}
