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
};

/* Adds processes to the job, and fills in their heaps, with shared pages divided among the sharers.
 * Their later children are found without being told. */
void job_heaps_measure(struct job_heaps *job, struct process_heap *heaps, size_t count);

/* Returns the heaps, and the plain sum of RSS. The
 * less `headroom` there was at the last read, the closer it follows copying on write. A forked
 * child gets what its parent last read. */
struct process_size job_heaps_read(struct job_heaps *job, uint64_t headroom);
