#include "memory_watch.h"

#include "../futex.h"

#include <signal.h>
#include <string.h>

/* Twice what the promise names. It is a byte a nanosecond, so headroom is also a time. */
#define NS_PER_BYTE_OF_GROWTH 1
#define SHORTEST_LOOK_NS UINT64_C(1000000)
#define LEAST_PAUSE_NS UINT64_C(1000000000)
#define MOST_PAUSE_NS (600 * LEAST_PAUSE_NS)
#define LONGEST_HOLD_UP_NS UINT64_C(5000000000)
/* A mount that fills up kills nobody, so it keeps no more than this share free for others. */
#define MOST_MOUNT_CUSHION_SHARE 0.1

/* The limits at one look. */
struct situation {
    struct level levels[MOST_GAUGES];
    size_t count;
    struct cushions cushions;
    const struct level *tightest, *tightest_memory; /* NULL where there is none */
};

static uint64_t time_to_use(const struct level *level, uint64_t part) {
    uint64_t ns = level ? level->headroom / part * NS_PER_BYTE_OF_GROWTH : LONGEST_SLEEP_NS;
    return MIN(MAX(ns, SHORTEST_LOOK_NS), LONGEST_SLEEP_NS);
}

static int64_t spare_of(const struct situation *now, const struct level *level) {
    return level ? spare_under(level, now->cushions) : INT64_MAX / 2;
}

static void read_situation(const struct memory_watch *watch, struct situation *now) {
    uint64_t bytes = 0, memory = UINT64_MAX, mount = 0;
    for (size_t b = 0; b < watch->buffer_count; b++) {
        const struct watched *buffer = &watch->buffers[b];
        bytes += elastic_bytes(buffer->store) + buffer->unswept_bytes + buffer->kept_bytes;
    }
    now->count = gauges_read(watch->gauges, bytes, now->levels);
    for (const struct level *level = now->levels; level < now->levels + now->count; level++) {
        mount = level->is_mount && (!mount || level->limit < mount) ? level->limit : mount;
        memory = level->is_mount ? memory : MIN(memory, level->limit);
    }
    double share = watch->cushion_share;
    memory = memory == UINT64_MAX ? 0 : memory;
    now->cushions.memory = watch->cushion_bytes + (uint64_t)(share * (double)memory);
    now->cushions.mount = MIN(watch->cushion_bytes + (uint64_t)(share * (double)mount),
                              (uint64_t)(MOST_MOUNT_CUSHION_SHARE * (double)mount));
    now->tightest = now->tightest_memory = NULL;
    for (const struct level *level = now->levels; level < now->levels + now->count; level++) {
        if (spare_of(now, level) < spare_of(now, now->tightest)) {
            now->tightest = level;
        }
        if (!level->is_mount && spare_of(now, level) < spare_of(now, now->tightest_memory)) {
            now->tightest_memory = level;
        }
    }
}

static void tell(struct memory_watch *watch, struct news news) {
    pthread_mutex_lock(&watch->mutex);
    watch->news = news;
    pthread_mutex_unlock(&watch->mutex);
    signal_notify(&watch->news_signal);
}

/* A buffer that has to shrink again soon after growing back waits twice as long the next time. */
static void pause_growth(struct watched *buffer, uint64_t size_before) {
    uint64_t now = clock_ns(), size = elastic_bytes(buffer->store);
    bool recent = buffer->shrank_ns && now - buffer->shrank_ns < 4 * buffer->pause_ns;
    bool regrew = size_before > buffer->size_after_shrinking;
    buffer->pause_ns =
        recent ? MIN(buffer->pause_ns * (1 + regrew), MOST_PAUSE_NS) : LEAST_PAUSE_NS;
    buffer->shrank_ns = now;
    buffer->size_after_shrinking = size;
    store_relaxed(&buffer->store->control[CEILING], 0);
}

static void note_retired(struct watched *buffer, uint64_t bytes) {
    buffer->unswept_bytes += bytes;
    buffer->needs_sweep |= bytes > 0;
}

/* Each buffer gives at most its share of what is missing in one round, by what it has above its
 * minimum, and the rounds go on until nothing is. Returns the bytes retired. */
static uint64_t shrink(struct memory_watch *watch, const struct situation *now) {
    int64_t spare = spare_of(now, now->tightest);
    uint64_t total = 0, grown = 0;
    for (size_t b = 0; b < watch->buffer_count; b++) {
        spare += (int64_t)watch->buffers[b].unswept_bytes;
        grown += elastic_bytes(watch->buffers[b].store) - watch->buffers[b].store->least_bytes;
    }
    for (uint64_t before = UINT64_MAX; grown && before != total;) {
        int64_t spare_in_round = spare + (int64_t)(before = total);
        for (struct watched *buffer = watch->buffers; buffer < watch->buffers + watch->buffer_count;
             buffer++) {
            uint64_t size = elastic_bytes(buffer->store);
            int64_t missing = -room_to_stay(spare_in_round, size);
            if (missing <= 0 || size == buffer->store->least_bytes) {
                continue;
            }
            double share = MIN((double)(size - buffer->store->least_bytes) / (double)grown, 1.0);
            uint64_t due =
                (uint64_t)((double)missing * share * FAIRNESS_DIVISOR / (FAIRNESS_DIVISOR + 1)) + 1;
            uint64_t retired = elastic_retire(buffer->store, watch->ticket, due, false);
            if (retired) {
                pause_growth(buffer, size);
            }
            note_retired(buffer, retired);
            total += retired;
        }
    }
    return total;
}

/* Where the log has had to evict rows, their blocks are better given to it. */
static void make_room_for_log(struct memory_watch *watch, struct watched *buffer) {
    uint64_t shortage = load_relaxed(&buffer->store->control[LOG_SHORTAGE]);
    if (shortage != buffer->shortage_seen && buffer->may_grow) {
        uint64_t due = MIN(shortage - buffer->shortage_seen, elastic_bytes(buffer->store) / 100);
        due = buffer->store->largest_compressed ? 1 : due; /* one block of rows frees much log */
        note_retired(buffer, elastic_retire(buffer->store, watch->ticket, due, true));
    }
    buffer->shortage_seen = shortage;
}

/* Other runs under the limit wait for the retired memory too. */
static bool is_overdue(const struct memory_watch *watch) {
    return watch->held_up_ns && clock_ns() - watch->held_up_ns > LONGEST_HOLD_UP_NS;
}

/* Readers get as long as the job can spare. One that takes longer is stopped, as a rule. It is
 * waited for until a limit is near or it is overdue, and what it then touches is swept up later. */
static void sweep(struct memory_watch *watch, const struct situation *now, bool retired_now) {
    bool urgent = spare_of(now, now->tightest) <= 0, waited = false, drained = false;
    for (struct watched *buffer = watch->buffers; buffer < watch->buffers + watch->buffer_count;
         buffer++) {
        if (!buffer->needs_sweep) {
            continue;
        }
        if (!waited) {
            bool patient = retired_now || (urgent && buffer->unswept_bytes);
            uint64_t most_ns = patient ? time_to_use(now->tightest_memory, 4) : SHORTEST_LOOK_NS;
            drained = readers_drain(&buffer->store->readers, most_ns);
            waited = true;
            if (drained || !watch->held_up_ns) {
                watch->held_up_ns = drained ? 0 : clock_ns();
            }
        }
        if (!drained && !(buffer->unswept_bytes && (urgent || is_overdue(watch)))) {
            continue;
        }
        uint64_t retired = buffer->unswept_bytes + buffer->kept_bytes, kept = 0;
        bool freed = elastic_sweep(buffer->store, watch->ticket, &kept);
        buffer->kept_bytes = MIN(kept, retired);
        if (freed) {
            count_up(&buffer->store->control[GIVEN_BACK], retired - buffer->kept_bytes);
        } else if (buffer->may_grow) {
            struct news news = watch->news;
            buffer->may_grow = false;
            news.punch_failed = true;
            tell(watch, news);
        }
        buffer->unswept_bytes = 0;
        buffer->needs_sweep = !drained || buffer->kept_bytes;
    }
}

/* `size` is from before the limits were read, so that what grew since is not offered twice. */
static void publish(const struct memory_watch *watch, const struct watched *buffer,
                    const struct situation *now, uint64_t size) {
    word *control = buffer->store->control;
    int64_t room = INT64_MAX / 2, stated_room = room;
    uint64_t name[GAUGE_NAME_BYTES / sizeof(word)] = {0};
    for (const struct level *level = now->levels; level < now->levels + now->count; level++) {
        int64_t own = MAX(room_to_grow(level, now->cushions, size), 0);
        stated_room = level->is_stated ? MIN(stated_room, own) : stated_room;
        if (level == now->tightest) {
            room = own;
            memcpy(name, level->name, sizeof name);
        }
    }
    bool paused = !buffer->may_grow || clock_ns() - buffer->shrank_ns < buffer->pause_ns;
    store_relaxed(&control[CUSHION], now->cushions.memory);
    store_relaxed(&control[MOUNT_CUSHION], now->cushions.mount);
    /* All of the arena's buffers may grow before the next look, at worst into the cushion. */
    uint64_t offered = MAX((uint64_t)stated_room, now->cushions.memory) / watch->buffer_count;
    store_relaxed(&control[CEILING], paused ? 0 : size + MIN((uint64_t)stated_room, offered));
    store_relaxed(&control[ROOM], buffer->may_grow ? (uint64_t)room : 0);
    for (size_t i = 0; i < sizeof name / sizeof *name; i++) {
        store_relaxed(&control[BINDING + i], name[i]);
    }
}

uint64_t memory_watch_look(struct memory_watch *watch) {
    struct situation now;
    uint64_t sizes[watch->buffer_count + 1];
    for (size_t b = 0; b < watch->buffer_count; b++) {
        sizes[b] = elastic_bytes(watch->buffers[b].store);
    }
    read_situation(watch, &now);
    bool had_to_give = false;
    for (size_t b = 0; b < watch->buffer_count; b++) {
        had_to_give |= watch->buffers[b].unswept_bytes > 0;
        make_room_for_log(watch, &watch->buffers[b]);
    }
    bool shrank = shrink(watch, &now) > 0;
    sweep(watch, &now, shrank);
    for (size_t b = 0; b < watch->buffer_count; b++) {
        publish(watch, &watch->buffers[b], &now, sizes[b]);
    }
    const struct level *memory = now.tightest_memory;
    bool alarm = memory && memory->headroom < now.cushions.memory / 2 && !shrank && !had_to_give &&
                 !watch->alarmed;
    watch->alarmed = alarm || (watch->alarmed && spare_of(&now, memory) < 0);
    if (alarm || (shrank && !watch->news.shrinks)) {
        struct news news = watch->news;
        news.cushion = now.cushions.memory;
        if (alarm) {
            news.alarms++;
            news.alarm_cause = *memory;
        } else {
            news.shrinks++;
            news.shrink_cause = *now.tightest;
        }
        tell(watch, news);
    }
    /* With nothing to give and nothing more to tell, there is no hurry. */
    return watch->alarmed ? LONGEST_SLEEP_NS / 4 : time_to_use(memory, shrank ? 8 : 2);
}

static void *run(void *argument) {
    struct memory_watch *watch = argument;
    pthread_setname_np(pthread_self(), "shmbuf-watch");
    for (uint64_t seen; (seen = signal_read(&watch->stop_signal)) < 2;) {
        signal_sleep(&watch->stop_signal, seen, memory_watch_look(watch));
    }
    return NULL;
}

int memory_watch_start(struct memory_watch *watch) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for Python's main thread */
    int number = pthread_create(&watch->thread, NULL, run, watch);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return number;
}

void memory_watch_stop(struct memory_watch *watch) {
    signal_notify(&watch->stop_signal);
    pthread_join(watch->thread, NULL);
    signal_notify(&watch->news_signal);
}

struct news memory_watch_news(struct memory_watch *watch) {
    pthread_mutex_lock(&watch->mutex);
    struct news news = watch->news;
    pthread_mutex_unlock(&watch->mutex);
    return news;
}
