/* The files behind each limit, kept open, and the arithmetic on them. */
#pragma once

#include "level.h"

/* A gauge's headroom is limit - usage + reclaimable - withheld, each term a sum of figures.
 * Half of the reclaimable slab counts too, less what shared memory pins. The job's arenas, which
 * can grow at any time, are its files by their path and its System V segments by their id. */
enum term {
    TERM_LIMIT,
    TERM_USAGE,
    TERM_RECLAIMABLE,
    TERM_SLAB,
    TERM_SHARED,
    TERM_ARENA_FILE,
    TERM_SEGMENT,
    TERM_COUNT,
};

/* What adds to a gauge's usage beside its figures. native_gauges.py has the same numbers. */
enum meter {
    METER_NONE,
    METER_MOUNT,    /* statfs, which gives the limit too */
    METER_ARENA,    /* this arena */
    METER_JOB_HELD, /* the job's heaps, and its arenas, which are at least this one */
    METER_JOB_RSS,  /* the sum of the job's RSS */
    METER_COUNT,
};

struct gauge_settings {
    const char *name;
    uint64_t stated_limit, withheld_bytes;
    enum meter meter;
    bool is_mount, is_stated;
};

struct gauge_table;
struct job_heaps;

/* These fail with errno set: E2BIG past the table's size. A figure belongs to the gauge that was
 * added last. It is the one number in the file if `key` is empty. */
struct gauge_table *gauge_table_new(const char *directory, uint64_t fixed_bytes);
bool gauge_table_add(struct gauge_table *table, const struct gauge_settings *settings);
bool gauge_table_add_figure(struct gauge_table *table, enum term term, const char *path,
                            const char *key);
void gauge_table_free(struct gauge_table *table);

/* `job` is NULL until the job's processes are known. */
size_t gauge_table_read(struct gauge_table *table, uint64_t elastic_bytes, struct job_heaps *job,
                        struct level levels[MOST_GAUGES]);
