/* The process's threads for gathering. They start at first use, take no signals, and run on the
 * CPUs that their caller may use. A forked child starts its own. */
#pragma once

#include "shared.h"

#define MOST_THREADS 64

/* How many of the threads wanted, the caller among them, have a CPU to run on. */
size_t workers_available(size_t wanted);

/* Runs every task below `tasks`, and returns when all are done. The caller is thread 0, and does
 * whatever no other thread has begun, so a slow or missing one delays nothing. */
void workers_run(size_t threads, size_t tasks,
                 void (*run)(void *context, size_t thread, size_t task), void *context);
