/* Measures the heaps of a job's processes, with a page that forks share counted once. */
#pragma once

#include "process.h"

struct job_heaps;

/* Returns NULL if it lacks the memory. */
struct job_heaps *job_heaps_new(void);
void job_heaps_free(struct job_heaps *job);

struct process_heap {
    pid_t pid;
    uint64_t bytes;
    uint64_t swap_excess; /* the part of its swap that counts for other processes */
};

/* How far the heaps can be trusted. */
struct heap_accuracy {
    uint64_t missing_bytes; /* the most that measuring again could add */
    size_t unmeasured;      /* forks that are still taken to share all that they began with */
    bool overcounts;        /* the kernel would not tell what a process shares */
};

/* Adds processes to the job, and fills in their heaps, with shared pages divided among the sharers.
 * Their later children are found without being told. */
void job_heaps_measure(struct job_heaps *job, struct process_heap *heaps, size_t count);

/* The same for a caller that decides itself when to spend the time on a `walk` of the page tables.
 * Between walks the heaps err low, so they never show a peak that did not happen. */
struct heap_accuracy job_heaps_follow(struct job_heaps *job, struct process_heap *heaps,
                                      size_t count, bool walk);

/* Returns the heaps, and the plain sum of RSS. The less `headroom` there was at the last read, the
 * closer it follows copying on write. A forked child gets what its parent last read. */
struct process_size job_heaps_read(struct job_heaps *job, uint64_t headroom);
