/* Works out how much is left under each limit, for the plan, the monitor and writers alike.
 *
 * Python says which files hold a limit's figures (budget/limits/reader.py). This keeps those files
 * open, and reads them without the GIL. */
#pragma once

#include "../shared.h"

/* Enough for 60 levels of cgroups. Most of them have no limit. */
#define MOST_LIMITS 128
#define LIMIT_NAME_BYTES 24
#define UNKNOWN UINT64_MAX

/* What a figure means. The figures of one term are added up. */
enum term {
    TERM_LIMIT,
    TERM_USAGE,
    TERM_CACHE,      /* the part of the usage that the kernel gives back */
    TERM_DIRTY,      /* the part of the cache that must first be written to disk */
    TERM_SLAB,       /* the kernel's own caches */
    TERM_SHARED,     /* shared memory, which pins some of those */
    TERM_KERNEL,     /* all kernel memory, where the caches are not told apart */
    TERM_SWAP,       /* swapped out, unless it is in TERM_SWAP_FREE */
    TERM_SWAP_FREE,  /* unused swap, and pages that are in memory too */
    TERM_ARENA_FILE, /* one of the job's arenas, by its path */
    TERM_SEGMENT,    /* one of its System V segments, by its id in the listing */
    TERM_COUNT,
};

/* Where the usage comes from. */
enum usage {
    USAGE_FIGURES,
    USAGE_MOUNT,   /* statfs, which gives the limit too */
    USAGE_ARENA,   /* this arena alone */
    USAGE_JOB,     /* the job's heaps and its arenas */
    USAGE_JOB_RSS, /* the sum of the job's RSS */
    USAGE_COUNT,
};

struct limit_source {
    uint64_t id; /* Python's */
    char name[LIMIT_NAME_BYTES];
    uint64_t stated_bytes; /* UNKNOWN if a file has the limit */
    int64_t extra_bytes;   /* usage that no figure shows, or less for memory about to be freed */
    enum usage usage;
    bool is_mount;  /* a limit on the mount, which kills no process when it is full */
    bool is_stated; /* declared to the owner, so other peers do not know of it */
};

/* One limit as it is now. If a figure cannot be read, `used` is UNKNOWN and there is no headroom.
 * The limit then keeps the size that it last had. One that never had a size binds nobody. */
struct level {
    struct limit_source source;
    uint64_t limit, used, dirty;
    int64_t headroom;      /* negative past the limit */
    uint64_t swapped, lag; /* `lag` is by how much the figure for the cache can be out of date */
};

struct limit_reader;
struct job_heaps;

/* `fixed_bytes` is the arena apart from the buffers that grow. `job` may be NULL. These three fail
 * with errno set, which is E2BIG past the reader's size. */
struct limit_reader *limit_reader_new(const char *directory, struct job_heaps *job,
                                      uint64_t fixed_bytes, uint64_t lag_bytes);
bool limit_reader_add(struct limit_reader *reader, const struct limit_source *source);
/* A figure belongs to the last source. If `key` is empty, it is the one number in the file. */
bool limit_reader_add_figure(struct limit_reader *reader, enum term term, const char *path,
                             const char *key);
/* Closes the files, which are then opened for each read. No other thread may be reading. */
void limit_reader_close_files(struct limit_reader *reader);
void limit_reader_free(struct limit_reader *reader);

/* Fills in all limits but those that are known to be unlimited now, and returns how many.
 * `grown_bytes` is the rest of the arena. Any thread may call it, also in a forked child. */
size_t limit_reader_read(struct limit_reader *reader, uint64_t grown_bytes,
                         struct level levels[MOST_LIMITS]);
