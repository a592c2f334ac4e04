/* The owner's thread that writes one replay buffer's rows to its log. It never needs the GIL.
 *
 * A round appends extents, syncs them, and only then moves the lanes' `written`. So a row leaves
 * memory only once it is safe, a failed round is simply repeated, and the dirty page cache is never
 * more than one round. A commit is as many rounds as it takes to reach the lanes' ends, and then a
 * new head. persistence/store/keeper.py says how much it may write, and deletes old segments. */
#pragma once

#include "extent.h"
#include "head.h"

#include <pthread.h>

struct flusher_status {
    uint64_t tried, served; /* the latest request that a commit has begun, and that one has met */
    uint64_t commits;       /* those that had work and have ended, even in failure */
    uint64_t appended;      /* bytes, which are synced and end at `place` */
    struct log_place place;
    int error;    /* of the last commit */
    bool is_held; /* the last commit stopped at `allowed`, and its head has all that was appended */
};

struct lane_progress {
    uint64_t appended, goal, gap_end; /* positions */
    uint64_t last_segment, last_synced_segment;
};

struct flusher {
    struct storage *storage;
    uint32_t salt;
    uint64_t round_bytes;
    word segment_bytes;
    word requested; /* counts requests for a commit */
    word allowed;   /* it begins no extent once it has appended that many bytes */
    word left_free; /* nor once the file system has only that many free */
    word stopping;
    pthread_t thread;

    /* The thread's own. */
    struct log_files files;
    struct extent_encoder *encoder; /* NULL from a failure until the files are rewound */
    struct lane_progress *lanes;
    size_t next_lane;
    struct head *head, *last_head;

    pthread_mutex_t mutex; /* for the next two */
    struct flusher_status status;
    int head_descriptor; /* of the last head that is known to be durable, or -1 */
};

/* Every flusher of this process notifies it after each commit. */
extern word flusher_news;

/* Set the first four members before. The log must end at `end`, and hold the lanes' rows below
 * their `written`. `folder` stays the caller's. False without memory. */
bool flusher_init(struct flusher *flusher, int folder, struct log_place end, const char *store_id);
void flusher_free(struct flusher *flusher);

/* Returns an error number. */
int flusher_start(struct flusher *flusher);
void flusher_stop(struct flusher *flusher);

/* Asks for a commit of all that has been added so far, and returns the request's number. */
uint64_t flusher_request(struct flusher *flusher);
