/* The owner's thread that reads the limits, and takes memory from elastic buffers when the job
 * needs it. It never needs the GIL. arena/memory_monitor.py logs what it reports. */
#pragma once

#include "../replay/elastic.h"
#include "cushion.h"

struct monitored {
    struct storage *storage;
    bool yields;    /* it may be shrunk; if not, the others shrink to make room for it */
    bool has_floor; /* it has a share of the monitor's `floor_bytes` */
    bool may_grow;

    uint64_t size; /* at the start of this look */
    uint64_t rows_added, first_written_ns, last_written_ns;
    uint64_t shortage_seen;
    uint64_t size_after_shrinking, shrank_ns, pause_ns; /* it grows again after that pause */
    uint64_t unswept_bytes;                             /* retired, and not yet punched out */
    uint64_t kept_bytes; /* retired, and left by a sweep to a peer that was using them */
    bool needs_sweep;
};

/* The counts only grow. An alarm says that memory is short with nothing left to give back. */
struct report {
    uint64_t shrinks, alarms;
    struct level shrink_cause, alarm_cause; /* at the first shrink, and at the latest alarm */
    uint64_t cushion;
    bool punch_failed;
    size_t level_count;
    struct level levels[MOST_LIMITS]; /* at the last look */
};

struct monitor {
    uint64_t ticket, floor_bytes;
    struct cushion_rule cushion;
    bool has_callback;
    struct monitored *buffers;
    size_t buffer_count;

    uint64_t short_since_ns; /* since when the cushion has not been whole, or 0 */
    uint64_t held_up_ns;     /* since when readers have held up every sweep, or 0 */
    bool alarmed;
    pthread_mutex_t mutex; /* for the next two */
    struct limit_reader *reader;
    struct report report;
    word report_signal, stop_signal;
    pthread_t thread;
};

/* Looks once, and returns how long the next look can wait. */
uint64_t monitor_look(struct monitor *monitor);

/* Returns an error number. */
int monitor_start(struct monitor *monitor);
void monitor_stop(struct monitor *monitor);
