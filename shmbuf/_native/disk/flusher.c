#include "flusher.h"

#include "../futex.h"
#include "../memory/process.h"
#include "../replay/cache.h"
#include "../replay/raw_read.h"
#include "group.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* A row is durable within this time and that of one commit. */
#define COMMIT_INTERVAL_NS UINT64_C(750000000)
#define EXTENT_BYTES (UINT64_C(4) << 20)

/* Of one commit. Writers that keep evicting each other's tails must not put off every head. */
#define MOST_ATTEMPTS 4

word flusher_news;

enum progress { REACHED, ROUND_IS_FULL, HELD };

static uint64_t written_of(const struct storage *storage, size_t lane) {
    return load_relaxed(&storage->lanes[lane].written);
}

/* An idle lane's last step can age out before it is final, and is then never written. */
static void skip_evicted(struct flusher *flusher, size_t lane) {
    struct lane_progress *progress = &flusher->lanes[lane];
    uint64_t floor = MIN(lane_oldest_intact(&flusher->storage->lanes[lane]), progress->goal);
    if (floor > progress->appended) {
        progress->appended = progress->gap_end = floor;
    }
}

/* Reads a lane's end, and sets its goal. A step with pending next values can still be given
 * finals, so it must wait. */
static int aim(struct flusher *flusher, size_t lane, uint64_t *end, uint64_t *invalid_ever) {
    const struct storage *storage = flusher->storage;
    enum outcome pending;
    do {
        if (!lane_committed(&storage->lanes[lane], end, invalid_ever) || *end >= POSITION_LIMIT ||
            *end < written_of(storage, lane)) {
            return EBADMSG;
        }
        pending = raw_read_pending(storage, lane, *end, NULL);
    } while (pending == OVERTAKEN);
    flusher->lanes[lane].goal =
        MAX(*end - (pending == DONE ? storage->envs : 0), written_of(storage, lane));
    return 0;
}

/* One extent, which is read from the cache a piece at a time, so that the monitor never has to wait
 * for the disk. */
struct encoding {
    struct flusher *flusher;
    size_t lane;
    uint64_t most_bytes, reached; /* `reached` is 0 until it has begun */
    struct encoded_bytes piece;
};

static enum outcome encode_piece(void *context) {
    struct encoding *encoding = context;
    struct flusher *flusher = encoding->flusher;
    const struct lane_progress *progress = &flusher->lanes[encoding->lane];
    if (!row_is_intact(flusher->storage, encoding->lane, progress->appended)) {
        return OVERTAKEN;
    }
    if (!encoding->reached) {
        struct log_place end = flusher->files.end;
        encoding->reached =
            extent_begin(flusher->encoder, encoding->lane, progress->appended, progress->goal,
                         encoding->most_bytes, end.segment, end.rows_bytes);
    }
    return extent_next_bytes(flusher->encoder, &encoding->piece);
}

static int append_extent(struct flusher *flusher, size_t lane, uint64_t most_bytes,
                         uint64_t *round_bytes) {
    struct log_files *files = &flusher->files;
    struct lane_progress *progress = &flusher->lanes[lane];
    uint64_t segment_bytes = load_relaxed(&flusher->segment_bytes);
    int error = log_files_prepare(files, segment_bytes);
    if (error) {
        return error;
    }
    most_bytes = MIN(most_bytes, segment_bytes - files->end.rows_bytes);
    struct encoding encoding = {flusher, lane, .most_bytes = most_bytes};
    enum outcome outcome;
    while ((outcome = readers_run_counted(&flusher->storage->readers, encode_piece, &encoding)) ==
               DONE &&
           encoding.piece.size) {
        if ((error = log_files_append_rows(files, encoding.piece.start, encoding.piece.size))) {
            return error;
        }
        *round_bytes += encoding.piece.size;
    }
    struct encoded_bytes entry = {0};
    if (outcome == DONE && !extent_index_entry(flusher->encoder, &entry)) {
        outcome = NO_MEMORY;
    }
    if (!row_is_intact(flusher->storage, lane, progress->appended)) {
        return ROWS_WERE_EVICTED;
    }
    if (outcome != DONE) {
        return outcome == NO_MEMORY ? ENOMEM : outcome == NO_ROOM ? EFBIG : EBADMSG;
    }
    if ((error = log_files_append_index(files, entry.start, entry.size))) {
        return error;
    }
    *round_bytes += entry.size;
    extent_publish(flusher->encoder);
    progress->appended = encoding.reached;
    progress->last_segment = files->end.segment;
    return 0;
}

/* The bytes that it may append now. Others can fill the disk between two of the keeper's looks. */
static uint64_t room_left(struct flusher *flusher) {
    uint64_t room = load_relaxed(&flusher->allowed), left_free = load_relaxed(&flusher->left_free);
    room -= MIN(room, flusher->status.appended);
    struct statvfs disk;
    if (left_free && fstatvfs(flusher->files.folder, &disk) == 0 && disk.f_blocks) {
        uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
        room = MIN(room, free_bytes - MIN(free_bytes, left_free));
    }
    return room;
}

/* Appends an extent of each lane in turn, so that the log is in about the order of age. */
static int append_round(struct flusher *flusher, uint64_t *bytes, enum progress *progress) {
    size_t lane_count = flusher->storage->lane_count;
    uint64_t room = 0;
    for (size_t idle = 0; idle < lane_count; idle++) {
        size_t lane = flusher->next_lane;
        skip_evicted(flusher, lane);
        if (flusher->lanes[lane].appended < flusher->lanes[lane].goal) {
            room = *bytes ? room : room_left(flusher);
            uint64_t allowed = room - MIN(room, *bytes);
            if (!allowed || *bytes >= flusher->round_bytes ||
                log_files_need_sync(&flusher->files)) {
                *progress = allowed ? ROUND_IS_FULL : HELD;
                return 0;
            }
            uint64_t most = MIN(MIN(allowed, EXTENT_BYTES), flusher->round_bytes);
            int error = append_extent(flusher, lane, most, bytes);
            if (error) {
                return error;
            }
            idle = SIZE_MAX;
        }
        flusher->next_lane = (lane + 1) % lane_count;
    }
    *progress = REACHED;
    return 0;
}

/* Forgets the round that failed. The encoder goes too, since it remembers keys in the files. */
static void give_up_round(struct flusher *flusher) {
    for (size_t lane = 0; lane < flusher->storage->lane_count; lane++) {
        flusher->lanes[lane].appended = written_of(flusher->storage, lane);
        flusher->lanes[lane].last_segment = flusher->lanes[lane].last_synced_segment;
    }
    extent_encoder_free(flusher->encoder);
    flusher->encoder = NULL;
    log_files_rewind(&flusher->files); /* now, to free the space, and again before the next round */
}

static int recover(struct flusher *flusher) {
    int error = log_files_rewind(&flusher->files);
    if (!error && !(flusher->encoder = extent_encoder_new(flusher->storage, flusher->salt))) {
        return ENOMEM;
    }
    return error;
}

static int run_round(struct flusher *flusher, enum progress *progress) {
    struct storage *storage = flusher->storage;
    uint64_t bytes = 0;
    int error = flusher->encoder ? 0 : recover(flusher);
    if (error) {
        return error;
    }
    error = append_round(flusher, &bytes, progress);
    if (error || (bytes && (error = log_files_sync(&flusher->files)))) {
        give_up_round(flusher);
        *progress = ROUND_IS_FULL;
        return error == ROWS_WERE_EVICTED ? 0 : error;
    }
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        struct lane_progress *reached = &flusher->lanes[lane];
        reached->last_synced_segment = reached->last_segment;
        if (reached->appended != written_of(storage, lane)) {
            cache_publish_written(storage, lane, reached->appended);
        }
    }
    pthread_mutex_lock(&flusher->mutex);
    flusher->status.appended += bytes;
    flusher->status.is_held &= !bytes;
    flusher->status.place = flusher->files.synced;
    pthread_mutex_unlock(&flusher->mutex);
    return 0;
}

/* False if the row has left the index. */
static bool segment_of(const struct flusher *flusher, size_t lane, uint64_t position,
                       uint64_t *segment) {
    const struct storage *storage = flusher->storage;
    uint64_t location = location_of(storage, locate(storage, lane, position));
    *segment = location_segment(location, flusher->files.synced.segment);
    return row_is_intact(storage, lane, position);
}

/* Reads a lane's end into the head, and raises its floor as far as that end demands. */
static int read_end(struct flusher *flusher, size_t number) {
    struct lane_head *lane = &flusher->head->lanes[number];
    int error = aim(flusher, number, &lane->end, &lane->invalid_ever);
    lane->floor = MIN(oldest_held(lane->floor, lane->end, flusher->storage->lane_rows), lane->end);
    return error;
}

/* Fills the head with the state that this commit aims at. */
static int take_aim(struct flusher *flusher) {
    const struct storage *storage = flusher->storage;
    struct head *head = flusher->head;
    /* These come first, so that under pacing a resumed run owes no samples that it never earned. */
    head->sampled = load_acquire(&storage->control[DELIVERED]); /* [commit] */
    head->late_updates = load_relaxed(&storage->control[LATE_UPDATES]);
    head->top_leaf = load_relaxed(&storage->control[TOP_LEAF]);
    for (size_t number = 0; number < storage->lane_count; number++) {
        struct lane_head *lane = &head->lanes[number];
        int error = aim(flusher, number, &lane->end, &lane->invalid_ever);
        if (error) {
            return error;
        }
        do {
            lane->floor = MIN(oldest_held(lane_oldest_intact(&storage->lanes[number]), lane->end,
                                          storage->lane_rows),
                              lane->end);
            lane->first_segment = flusher->files.synced.segment;
        } while (lane->floor < written_of(storage, number) &&
                 !segment_of(flusher, number, lane->floor, &lane->first_segment));
    }
    /* The ends are read again after all the floors. Otherwise the head could lack both the rows
     * that were added meanwhile and the rows that those have evicted. */
    int error = 0;
    for (size_t number = 0; !error && number < storage->lane_count; number++) {
        error = read_end(flusher, number);
    }
    return error;
}

/* Makes the head say what was reached. A lane that fell short of its goal ends earlier. */
static void settle_head(struct flusher *flusher) {
    const struct storage *storage = flusher->storage;
    flusher->head->place = flusher->files.synced;
    for (size_t number = 0; number < storage->lane_count; number++) {
        struct lane_head *lane = &flusher->head->lanes[number];
        lane->written = written_of(storage, number);
        lane->last_segment = flusher->lanes[number].last_synced_segment;
        for (uint64_t end = lane->written + (storage->final_bytes ? storage->envs : 0);
             lane->end > end;) {
            lane->invalid_ever -=
                flags_at(storage, locate(storage, number, --lane->end).cell) & ROW_INVALID;
        }
        lane->floor = MIN(MAX(lane->floor, flusher->lanes[number].gap_end), lane->end);
        lane->written = MAX(lane->written, lane->floor);
        if (lane->floor >= lane->written) {
            lane->first_segment = lane->last_segment = 0;
        }
    }
}

static int write_head(struct flusher *flusher, bool insists) {
    int descriptor;
    int error =
        head_write(flusher->head, flusher->storage, insists, flusher->files.folder, &descriptor);
    if (error) {
        return error;
    }
    memcpy(flusher->last_head, flusher->head, head_size(flusher->storage->lane_count));
    pthread_mutex_lock(&flusher->mutex);
    int old = flusher->head_descriptor;
    flusher->head_descriptor = descriptor;
    pthread_mutex_unlock(&flusher->mutex);
    if (old >= 0) {
        close(old);
    }
    uint64_t rows = 0;
    for (size_t lane = 0; lane < flusher->storage->lane_count; lane++) {
        rows += flusher->head->lanes[lane].end;
    }
    store_relaxed(&flusher->storage->control[DISK_DURABLE_ROWS], rows);
    return 0;
}

/* Whether a round has skipped rows that the head was aimed at. */
static bool has_new_gap(const struct flusher *flusher) {
    bool any = false;
    for (size_t number = 0; number < flusher->storage->lane_count; number++) {
        any |= flusher->lanes[number].gap_end > flusher->head->lanes[number].floor;
    }
    return any;
}

/* False if it must be made again, because a lane's last step aged out before it was written. The
 * head would lack that lane's rows, and also the rows that replaced them. */
static bool commit(struct flusher *flusher, uint64_t started_ns, bool is_last_attempt) {
    struct flusher_status *status = &flusher->status;
    uint64_t request = load_acquire(&flusher->requested); /* [request] */
    enum progress progress = ROUND_IS_FULL;
    int error = take_aim(flusher);
    bool has_news = request > status->tried || status->error || status->is_held || error;
    if (!error) {
        while (!error && progress == ROUND_IS_FULL && !load_relaxed(&flusher->stopping)) {
            error = run_round(flusher, &progress);
        }
        bool insists = is_last_attempt || error || progress != REACHED;
        if (!insists && has_new_gap(flusher)) {
            return false;
        }
        /* Even after a failed round, a new head saves the earlier ones and frees old segments. */
        settle_head(flusher);
        has_news |=
            error || progress != REACHED ||
            memcmp(flusher->head, flusher->last_head, head_size(flusher->storage->lane_count));
        int head_error = has_news ? write_head(flusher, insists) : 0;
        if (head_error == ROWS_WERE_EVICTED) {
            return false;
        }
        error = error ? error : head_error;
    }
    bool is_whole = !error && progress == REACHED;
    if (is_whole) {
        store_relaxed(&flusher->storage->control[DISK_DURABLE_NS], started_ns);
    }
    if (has_news) {
        pthread_mutex_lock(&flusher->mutex);
        status->tried = request;
        status->served = is_whole ? request : status->served;
        status->commits++;
        status->error = error;
        status->is_held = progress == HELD;
        pthread_mutex_unlock(&flusher->mutex);
        signal_notify(&flusher_news);
    }
    return true;
}

/* A round between commits, for writers that are running out of room. */
static enum progress make_room(struct flusher *flusher) {
    enum progress progress;
    for (size_t lane = 0; lane < flusher->storage->lane_count; lane++) {
        uint64_t end, invalid_ever;
        if (aim(flusher, lane, &end, &invalid_ever)) {
            return HELD;
        }
    }
    return run_round(flusher, &progress) ? HELD : progress;
}

static void *run(void *argument) {
    struct flusher *flusher = argument;
    const struct flusher_status *status = &flusher->status;
    word *signal = &flusher->storage->control[FLUSH_SIGNAL];
    pthread_setname_np(pthread_self(), "shmbuf-flusher");
    enum progress progress = REACHED;
    for (uint64_t due_ns = 0, answered = 0;;) {
        uint64_t seen = signal_read(signal) | 1, now_ns = clock_ns();
        if (load_relaxed(&flusher->stopping)) {
            return NULL;
        }
        bool is_let_go = status->is_held && !status->error && room_left(flusher);
        /* Only a commit reports that a round was held up or has failed. */
        if (now_ns >= due_ns || progress == HELD || is_let_go ||
            load_relaxed(&flusher->requested) > status->tried) {
            due_ns = now_ns + COMMIT_INTERVAL_NS;
            progress = REACHED;
            for (int attempt = 1; !commit(flusher, now_ns, attempt == MOST_ATTEMPTS); attempt++) {
            }
        } else if (!status->error && !status->is_held &&
                   (seen != answered || progress == ROUND_IS_FULL)) {
            answered = seen;
            progress = make_room(flusher);
        } else {
            signal_sleep(signal, seen, due_ns - now_ns);
        }
    }
}

bool flusher_init(struct flusher *flusher, int folder, struct log_place end, const char *store_id) {
    struct storage *storage = flusher->storage;
    pthread_mutex_init(&flusher->mutex, NULL);
    flusher->head_descriptor = -1;
    flusher->files = log_files_at(folder, end);
    flusher->status.place = end;
    flusher->encoder = extent_encoder_new(storage, flusher->salt);
    flusher->lanes = calloc(storage->lane_count, sizeof *flusher->lanes);
    flusher->head = head_new(storage, store_id);
    flusher->last_head = calloc(1, head_size(storage->lane_count));
    for (size_t lane = 0; flusher->lanes && lane < storage->lane_count; lane++) {
        struct lane_progress *progress = &flusher->lanes[lane];
        progress->appended = written_of(storage, lane);
        if (!progress->appended ||
            !segment_of(flusher, lane, progress->appended - 1, &progress->last_segment)) {
            progress->last_segment = end.segment;
        }
        progress->last_segment = MIN(progress->last_segment, end.segment);
        progress->last_synced_segment = progress->last_segment;
    }
    return flusher->encoder && flusher->lanes && flusher->head && flusher->last_head;
}

void flusher_free(struct flusher *flusher) {
    log_files_close(&flusher->files);
    if (flusher->head_descriptor >= 0) {
        close(flusher->head_descriptor);
    }
    if (flusher->encoder) {
        extent_encoder_free(flusher->encoder);
    }
    free(flusher->lanes);
    free(flusher->head);
    free(flusher->last_head);
}

int flusher_start(struct flusher *flusher) {
    return start_thread(&flusher->thread, run, flusher);
}

void flusher_stop(struct flusher *flusher) {
    store_relaxed(&flusher->stopping, 1);
    signal_notify(&flusher->storage->control[FLUSH_SIGNAL]);
    pthread_join(flusher->thread, NULL);
    signal_notify(&flusher_news);
}

uint64_t flusher_request(struct flusher *flusher) {
    uint64_t request = atomic_fetch_add(&flusher->requested, 1) + 1; /* [request] */
    signal_notify(&flusher->storage->control[FLUSH_SIGNAL]);
    return request;
}
