#include "monitor.h"

#include "../futex.h"
#include "kernel_files.h"
#include "process.h"

#include <string.h>

/* One thread fills huge pages at up to this many bytes a nanosecond, which is GB/s. */
#define FASTEST_GROWTH 16
#define SHORTEST_LOOK_NS UINT64_C(1000000)
#define CALM_LOOK_NS UINT64_C(40000000) /* at which an idle monitor takes 0.5% of a core */
#define SECOND_NS UINT64_C(1000000000)
#define MOST_PAUSE_NS (600 * SECOND_NS)
#define LONGEST_HOLD_UP_NS (5 * SECOND_NS)
#define STILL_WRITTEN_NS (10 * SECOND_NS)
/* How long buffers that are being written, here or in other arenas, have to restore the cushion. */
#define GRACE_NS (SECOND_NS / 5)

/* What one look has found. */
struct situation {
    uint64_t time_ns;
    struct level levels[MOST_LIMITS];
    size_t count;
    struct cushions cushions;
    const struct level *tightest, *tightest_memory; /* NULL where there is none */
    uint64_t floor_each;
};

#define FOR_EACH(item, array, count)                                                               \
    for (__typeof__(*(array)) *item = (array); item < (array) + (count); item++)

static uint64_t time_at_one_gb_per_second(const struct level *level) {
    return level ? (uint64_t)MAX(level->headroom, 0) : UINT64_MAX;
}

/* The time in which the fastest growth takes that part of the headroom. */
static uint64_t time_to_use(const struct level *level, uint64_t part) {
    uint64_t ns = time_at_one_gb_per_second(level) / part / FASTEST_GROWTH;
    return MIN(MAX(ns, SHORTEST_LOOK_NS), LONGEST_SLEEP_NS);
}

static int64_t spare_of(const struct situation *now, const struct level *level) {
    return level ? spare_under(level, now->cushions) : INT64_MAX / 2;
}

/* Buffers share the floor equally. What a small one does not use of its share goes to the rest. */
static uint64_t floor_of_each(const struct monitor *monitor) {
    for (uint64_t share = 0;;) {
        uint64_t unused = monitor->floor_bytes, larger = 0;
        FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
            unused = minus(unused, buffer->has_floor && buffer->size < share ? buffer->size : 0);
            larger += buffer->has_floor && buffer->size >= share;
        }
        if (!larger || unused / larger <= share) {
            return share;
        }
        share = unused / larger;
    }
}

/* Whether it has no buffer to manage and no callback. It then has no reason to look often, or to
 * keep files open. */
static bool only_warns(const struct monitor *monitor) {
    return !monitor->buffer_count && !monitor->has_callback;
}

/* Sizes are read before the limits, so that what grows in between is not offered twice. */
static void read_situation(struct monitor *monitor, struct situation *now) {
    uint64_t bytes = 0, memory = UNKNOWN, mount = UNKNOWN;
    now->time_ns = clock_ns();
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        buffer->size = elastic_bytes(buffer->storage);
        bytes += buffer->size + buffer->unswept_bytes + buffer->kept_bytes;
        uint64_t added = elastic_rows_added(buffer->storage);
        if (added != buffer->rows_added) {
            buffer->rows_added = added;
            buffer->last_written_ns = now->time_ns;
            buffer->first_written_ns += buffer->first_written_ns ? 0 : now->time_ns;
        }
    }
    now->floor_each = floor_of_each(monitor);
    pthread_mutex_lock(&monitor->mutex);
    now->count = monitor->report.level_count =
        limit_reader_read(monitor->reader, bytes, now->levels);
    memcpy(monitor->report.levels, now->levels, now->count * sizeof *now->levels);
    if (only_warns(monitor)) {
        limit_reader_close_files(monitor->reader);
    }
    pthread_mutex_unlock(&monitor->mutex);
    FOR_EACH (level, now->levels, now->count) {
        uint64_t *smallest = level->source.is_mount ? &mount : &memory;
        *smallest = MIN(*smallest, level->limit);
    }
    now->cushions.memory = cushion_bytes(monitor->cushion, memory == UNKNOWN ? 0 : memory, false);
    now->cushions.mount = cushion_bytes(monitor->cushion, mount == UNKNOWN ? 0 : mount, true);
    now->tightest = now->tightest_memory = NULL;
    FOR_EACH (level, now->levels, now->count) {
        int64_t spare = level->limit == UNKNOWN ? INT64_MAX : spare_of(now, level);
        if (spare < spare_of(now, now->tightest)) {
            now->tightest = level;
        }
        if (!level->source.is_mount && spare < spare_of(now, now->tightest_memory)) {
            now->tightest_memory = level;
        }
    }
}

/* The room for a buffer to grow under all limits, or only under the stated ones. */
static int64_t room_for(const struct monitored *buffer, const struct situation *now,
                        struct cushions cushions, bool only_stated) {
    int64_t room = INT64_MAX / 2;
    FOR_EACH (level, now->levels, now->count) {
        if (level->source.is_stated || !only_stated) {
            room = MIN(room, room_to_grow(level, cushions, buffer->size));
        }
    }
    return room;
}

static uint64_t can_give(const struct monitored *buffer, const struct situation *now) {
    uint64_t floor = buffer->has_floor ? now->floor_each + elastic_step_bytes(buffer->storage) : 0;
    uint64_t least = MAX(elastic_least_bytes(buffer->storage), floor);
    return buffer->yields ? minus(elastic_bytes(buffer->storage), least) : 0;
}

/* A buffer that has to shrink again soon after growing back waits twice as long the next time. */
static void pause_growth(struct monitored *buffer, uint64_t size_before) {
    uint64_t now = clock_ns();
    bool recent = buffer->shrank_ns && now - buffer->shrank_ns < 4 * buffer->pause_ns;
    bool regrew = size_before > buffer->size_after_shrinking;
    buffer->pause_ns = recent ? MIN(buffer->pause_ns * (1 + regrew), MOST_PAUSE_NS) : SECOND_NS;
    buffer->shrank_ns = now;
    buffer->size_after_shrinking = elastic_bytes(buffer->storage);
    store_relaxed(&buffer->storage->control[CEILING], 0);
}

static void note_retired(struct monitored *buffer, uint64_t bytes) {
    buffer->unswept_bytes += bytes;
    buffer->needs_sweep |= bytes > 0;
}

/* Takes from the buffers that were written at `since_ns` or later. In one round each gives its
 * share of what is missing, and the rounds go on until nothing is. Returns the bytes retired. */
static uint64_t shrink_written_since(struct monitor *monitor, const struct situation *now,
                                     uint64_t since_ns, int64_t spare) {
    uint64_t total = 0, available = 0;
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        available += buffer->last_written_ns >= since_ns ? can_give(buffer, now) : 0;
    }
    for (uint64_t before = UINT64_MAX; available && before != total;) {
        int64_t spare_in_round = spare + (int64_t)(before = total);
        FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
            uint64_t size = elastic_bytes(buffer->storage), most = can_give(buffer, now);
            int64_t missing = -room_to_stay(spare_in_round, size);
            if (missing <= 0 || !most || buffer->last_written_ns < since_ns) {
                continue;
            }
            double share = MIN((double)most / (double)available, 1.0);
            uint64_t due =
                (uint64_t)((double)missing * share * FAIRNESS_DIVISOR / (FAIRNESS_DIVISOR + 1)) + 1;
            uint64_t retired = elastic_retire(buffer->storage, monitor->ticket, MIN(due, most));
            if (retired) {
                pause_growth(buffer, size);
            }
            note_retired(buffer, retired);
            total += retired;
        }
    }
    return total;
}

/* A buffer is still being written if it had a row during the later half of the time in which the
 * latest one was written, and at most STILL_WRITTEN_NS before that one's last row. */
static uint64_t still_written_since(const struct monitor *monitor) {
    uint64_t first = 0, last = 0;
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        if (buffer->yields && buffer->last_written_ns > last) {
            first = buffer->first_written_ns;
            last = buffer->last_written_ns;
        }
    }
    return last - MIN((last - first) / 2, STILL_WRITTEN_NS);
}

/* Elastic growth stops short of the cushion. So while the cushion is whole, only a buffer that has
 * just been written gives way, since it can refill. When the job itself needs memory, those that
 * are still being written go first, and the others give only what those cannot. */
static bool shrink(struct monitor *monitor, const struct situation *now) {
    int64_t spare = spare_of(now, now->tightest), unswept = 0;
    bool is_asked = false;
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        uint64_t wanted = MIN(load_relaxed(&buffer->storage->control[ROOM_WANTED]), UNLIMITED / 2);
        int64_t left = wanted ? room_for(buffer, now, least_cushions(now->cushions), false) : 0;
        if (left < (int64_t)wanted) {
            spare = MIN(spare, left - (int64_t)wanted);
            is_asked = true;
        }
        unswept += (int64_t)buffer->unswept_bytes;
    }
    spare += unswept;
    if (spare > 0 || !monitor->short_since_ns) {
        monitor->short_since_ns = spare > 0 ? 0 : now->time_ns;
    }
    if (spare > 0 || !now->tightest ||
        !(is_asked || now->time_ns - monitor->short_since_ns >= GRACE_NS ||
          (uint64_t)-spare >= cushion_under(now->tightest, now->cushions) / 8)) {
        return shrink_written_since(monitor, now, now->time_ns, spare);
    }
    uint64_t retired = shrink_written_since(monitor, now, still_written_since(monitor), spare);
    spare += (int64_t)retired;
    return retired + (spare <= 0 ? shrink_written_since(monitor, now, 0, spare) : 0);
}

/* Whether it is being written, has rows only on disk, and has no room to grow. */
static bool cache_is_short(const struct monitor *monitor, const struct monitored *buffer,
                           const struct situation *now) {
    const struct storage *storage = buffer->storage;
    bool has_rows_on_disk = false;
    for (size_t index = 0; storage->cached && index < storage->lane_count; index++) {
        struct lane *lane = &storage->lanes[index];
        has_rows_on_disk |= lane_oldest_cached(lane) > lane_oldest_held(lane, storage->lane_rows);
    }
    /* Until the next look, each buffer may take only its share of the room. */
    uint64_t needed = (monitor->buffer_count + 1) * (elastic_step_bytes(storage) + ROUNDING_BYTES);
    return has_rows_on_disk && buffer->may_grow && buffer->last_written_ns == now->time_ns &&
           room_for(buffer, now, now->cushions, false) < (int64_t)needed;
}

/* Evens out the caches' sizes. A cache loses no rows by shrinking, so the largest shrinks for the
 * smallest that is short of room, even if it is still being written. It frees a little at a time,
 * as the other grows into that. */
static void share_among_caches(struct monitor *monitor, const struct situation *now) {
    struct monitored *giver = NULL, *taker = NULL;
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        uint64_t bytes = can_give(buffer, now);
        if (buffer->unswept_bytes) {
            return;
        }
        if (buffer->storage->cached && (!giver || bytes > can_give(giver, now))) {
            giver = buffer;
        }
        if ((!taker || bytes < can_give(taker, now)) && cache_is_short(monitor, buffer, now)) {
            taker = buffer;
        }
    }
    if (!taker) {
        return;
    }
    uint64_t lead = minus(can_give(giver, now), can_give(taker, now));
    if (lead > 4 * MAX(elastic_step_bytes(giver->storage), elastic_step_bytes(taker->storage))) {
        note_retired(giver, elastic_retire(giver->storage, monitor->ticket, lead / 8));
        pause_growth(giver, giver->size);
    }
}

/* Where the log has had to evict rows, their empty blocks are better given to it. */
static void make_room_for_log(struct monitor *monitor, struct monitored *buffer) {
    uint64_t shortage = load_relaxed(&buffer->storage->control[LOG_SHORTAGE]);
    if (shortage != buffer->shortage_seen && buffer->may_grow && buffer->yields) {
        note_retired(buffer, elastic_retire_empty_rows(buffer->storage, monitor->ticket));
    }
    buffer->shortage_seen = shortage;
}

/* Whether readers have held up the sweep for too long. Other jobs under the same limit may be
 * waiting for the retired memory too. */
static bool is_overdue(const struct monitor *monitor) {
    return monitor->held_up_ns && clock_ns() - monitor->held_up_ns > LONGEST_HOLD_UP_NS;
}

/* Frees the retired blocks once the reads in flight have ended. A reader that takes long is usually
 * stopped. It is waited for only until a limit is near or the wait is overdue, and any page that it
 * touches after that is freed by a later sweep. Returns false if the kernel refuses to free
 * memory. */
static bool sweep(struct monitor *monitor, const struct situation *now, bool retired_now) {
    bool urgent = spare_of(now, now->tightest) <= 0, waited = false, drained = false, freed = true;
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        if (!buffer->needs_sweep) {
            continue;
        }
        if (!waited) {
            bool patient = retired_now || (urgent && buffer->unswept_bytes);
            uint64_t most_ns = patient ? time_to_use(now->tightest_memory, 4) : SHORTEST_LOOK_NS;
            drained = readers_drain(&buffer->storage->readers, most_ns);
            waited = true;
            if (drained || !monitor->held_up_ns) {
                monitor->held_up_ns = drained ? 0 : clock_ns();
            }
        }
        if (!drained && !(buffer->unswept_bytes && (urgent || is_overdue(monitor)))) {
            continue;
        }
        uint64_t retired = buffer->unswept_bytes + buffer->kept_bytes, kept = 0;
        bool punched = elastic_sweep(buffer->storage, monitor->ticket, &kept);
        buffer->kept_bytes = MIN(kept, retired);
        if (punched) {
            count_up(&buffer->storage->control[GIVEN_BACK], retired - buffer->kept_bytes);
        } else if (buffer->may_grow) {
            freed = buffer->may_grow = false;
        }
        buffer->unswept_bytes = 0;
        buffer->needs_sweep = !drained || buffer->kept_bytes;
    }
    return freed;
}

/* Tells the buffer's writers how far it may grow. `is_exhausted`: no buffer has anything to give.
 */
static void publish(const struct monitor *monitor, const struct monitored *buffer,
                    const struct situation *now, bool is_exhausted) {
    word *control = buffer->storage->control;
    bool needs_floor =
        buffer->has_floor && is_exhausted && buffer->size < now->floor_each &&
        room_for(buffer, now, now->cushions, false) < (int64_t)(now->floor_each - buffer->size);
    struct cushions cushions =
        needs_floor || !buffer->yields ? least_cushions(now->cushions) : now->cushions;
    uint64_t stated = (uint64_t)MAX(room_for(buffer, now, cushions, true), 0);
    /* All of the arena's elastic buffers may grow before the next look, at worst into the cushion.
     */
    uint64_t share = MAX(stated, cushions.memory) / monitor->buffer_count;
    uint64_t ceiling = buffer->size + (buffer->yields ? MIN(stated, share) : stated);
    if (!buffer->may_grow || clock_ns() - buffer->shrank_ns < buffer->pause_ns) {
        ceiling = 0;
    }
    store_relaxed(&control[CEILING], needs_floor ? MIN(ceiling, now->floor_each) : ceiling);
    int64_t hard = room_for(buffer, now, least_cushions(now->cushions), true);
    store_relaxed(&control[HARD_CEILING], buffer->size + (uint64_t)MAX(hard, 0));
    store_relaxed(&control[CUSHION], cushions.memory);
    store_relaxed(&control[MOUNT_CUSHION], cushions.mount);
    int64_t room = buffer->may_grow ? room_for(buffer, now, now->cushions, false) : 0;
    store_relaxed(&control[ROOM], (uint64_t)MAX(room, 0));
    uint64_t name[LIMIT_NAME_BYTES / sizeof(word)] = {0};
    if (now->tightest) {
        memcpy(name, now->tightest->source.name, sizeof name);
    }
    for (size_t i = 0; i < sizeof name / sizeof *name; i++) {
        store_relaxed(&control[BINDING + i], name[i]);
    }
}

static void report(struct monitor *monitor, const struct situation *now, bool shrank, bool alarm,
                   bool punch_failed) {
    struct report *report = &monitor->report;
    pthread_mutex_lock(&monitor->mutex);
    report->cushion = now->cushions.memory;
    report->punch_failed |= punch_failed;
    if (alarm) {
        report->alarms++;
        report->alarm_cause = *now->tightest_memory;
    }
    if (shrank && !report->shrinks++) {
        report->shrink_cause = *now->tightest;
    }
    pthread_mutex_unlock(&monitor->mutex);
    signal_notify(&monitor->report_signal);
}

uint64_t monitor_look(struct monitor *monitor) {
    uint64_t wanted[monitor->buffer_count + 1];
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        wanted[buffer - monitor->buffers] = load_relaxed(&buffer->storage->control[ROOM_WANTED]);
    }
    struct situation now;
    read_situation(monitor, &now);
    bool was_giving = false, is_exhausted = true;
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        was_giving |= buffer->unswept_bytes > 0;
        is_exhausted &= !can_give(buffer, &now);
        make_room_for_log(monitor, buffer);
    }
    share_among_caches(monitor, &now);
    bool shrank = shrink(monitor, &now), punch_failed = !sweep(monitor, &now, shrank);
    bool is_giving = shrank || was_giving;
    FOR_EACH (buffer, monitor->buffers, monitor->buffer_count) {
        publish(monitor, buffer, &now, is_exhausted);
        uint64_t *answered = &wanted[buffer - monitor->buffers];
        if (*answered && !is_giving) {
            atomic_compare_exchange_strong(&buffer->storage->control[ROOM_WANTED], answered, 0);
        }
    }
    const struct level *memory = now.tightest_memory;
    bool alarm = memory && memory->headroom < (int64_t)(now.cushions.memory / 2) &&
                 now.cushions.memory && !is_giving && !monitor->alarmed;
    monitor->alarmed = alarm || (monitor->alarmed && spare_of(&now, memory) < 0);
    if (alarm || punch_failed || (shrank && !monitor->report.shrinks)) {
        report(monitor, &now, shrank, alarm, punch_failed);
    }
    if (is_giving) {
        return time_to_use(memory, 8);
    }
    if (only_warns(monitor)) {
        return LONGEST_SLEEP_NS;
    }
    if (monitor->alarmed && is_exhausted) {
        return CALM_LOOK_NS;
    }
    /* Only a small cushion is worth more frequent looks, and then only for growth of 1 GB/s. */
    uint64_t ns = time_to_use(memory, 2);
    return MAX(ns, MIN(time_at_one_gb_per_second(memory) / 2, CALM_LOOK_NS));
}

static void *run(void *argument) {
    struct monitor *monitor = argument;
    pthread_setname_np(pthread_self(), "shmbuf-monitor");
    for (uint64_t seen; (seen = signal_read(&monitor->stop_signal)) < 2;) {
        signal_sleep(&monitor->stop_signal, seen, monitor_look(monitor));
    }
    return NULL;
}

int monitor_start(struct monitor *monitor) {
    return start_thread(&monitor->thread, run, monitor);
}

void monitor_stop(struct monitor *monitor) {
    signal_notify(&monitor->stop_signal);
    pthread_join(monitor->thread, NULL);
    signal_notify(&monitor->report_signal);
}
