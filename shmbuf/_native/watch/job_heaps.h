/* Adds up the heaps of a job's processes, for a limit that no cgroup accounts for. */
#pragma once

#include "process.h"

struct job_heaps;

/* Returns NULL, with errno set, if it lacks the memory or the thread. */
struct job_heaps *job_heaps_new(void);
void job_heaps_free(struct job_heaps *job);

/* Adds processes to the job. Their later children are found without being told. */
void job_heaps_add(struct job_heaps *job, const pid_t *pids, size_t count);

/* Returns the heaps, in which a page that a fork shares counts once, and the plain sum of RSS. The
 * less `headroom` there was at the last read, the closer it follows copying on write. A forked
 * child gets what its parent last read. */
struct process_size job_heaps_read(struct job_heaps *job, uint64_t headroom);
