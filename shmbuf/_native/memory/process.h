/* Reads what /proc tells of one process, and finds the processes that have just started. */
#pragma once

#include "../shared.h"

#include <pthread.h>
#include <sys/types.h>

struct process_status {
    pid_t parent;
    bool is_thread;
    bool is_forked;       /* and has not called exec since */
    uint64_t fault_bytes; /* a page for each minor fault, as copying on write is one */
};

struct process_size {
    uint64_t heap, resident;
};

/* Starts a thread that takes no signals, which are for Python. Returns an error number. */
int start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

/* Opens a file of /proc/PID. The descriptor never comes to stand for a later process. */
int process_open(pid_t pid, const char *file);

/* These read by `descriptor`, or by `pid` if that is -1. errno is ESRCH if the process is gone. */
bool process_read_status(pid_t pid, int descriptor, struct process_status *status);
bool process_read_size(pid_t pid, int descriptor, struct process_size *size);

/* Reads how far the heap and its swap are above their proportional shares. The kernel walks every
 * page table for this, which takes milliseconds for each GiB that is mapped. */
bool process_read_excess(pid_t pid, uint64_t *excess, uint64_t *swap_excess);

struct newcomers {
    int loadavg;
    pid_t seen_once, seen_twice; /* the last ids that had been given out at the last two looks */
};

void newcomers_open(struct newcomers *newcomers);

/* Calls `meet` with at least the ids given out since the last call, parents before children. It
 * returns whether the process was news. */
void newcomers_visit(struct newcomers *newcomers, bool (*meet)(void *, pid_t), void *context);
