/* The owner's thread that takes memory from elastic buffers when the job needs it. It never needs
 * the GIL. It also tells when memory is short and there is nothing left to take. */
#pragma once

#include "../watch/room.h"
#include "elastic.h"

struct watched {
    struct store *store;
    bool may_grow;
    uint64_t shortage_seen;
    uint64_t size_after_shrinking, shrank_ns, pause_ns; /* it grows again after that pause */
    uint64_t unswept_bytes;                             /* retired, and not yet punched out */
    uint64_t kept_bytes; /* retired, and left by a sweep to a peer that was using them */
    bool needs_sweep;
};

/* What the watch has to tell. The counts only grow. */
struct news {
    uint64_t shrinks, alarms;
    struct level shrink_cause, alarm_cause; /* the first of the one, and the latest of the other */
    uint64_t cushion;
    bool punch_failed;
};

struct memory_watch {
    struct gauges *gauges;
    uint64_t ticket;
    uint64_t cushion_bytes; /* or, if 0, */
    double cushion_share;
    struct watched *buffers;
    size_t buffer_count;

    uint64_t held_up_ns; /* since when readers have held up every sweep, or 0 */
    bool alarmed;
    pthread_mutex_t mutex; /* for `news` */
    struct news news;
    word news_signal, stop_signal;
    pthread_t thread;
};

/* Looks once, and returns how long the next look can wait. */
uint64_t memory_watch_look(struct memory_watch *watch);

/* Returns an error number. */
int memory_watch_start(struct memory_watch *watch);
void memory_watch_stop(struct memory_watch *watch);

struct news memory_watch_news(struct memory_watch *watch);
