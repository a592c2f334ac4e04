/* The threads for gathering. Jobs are plain memory, so ThreadSanitizer sees a missing ordering. */
#include "harness.h"

#include "workers.h"

#include <sys/wait.h>
#include <unistd.h>

#define MOST_TASKS 9
#define CALLERS 3

struct job {
    size_t threads, input;
    size_t runs[MOST_TASKS], outputs[MOST_TASKS];
    size_t by_thread[MOST_THREADS]; /* each thread's own, like a decoder */
};

static void run_task(void *context, size_t thread, size_t task) {
    struct job *job = context;
    CHECK(thread < job->threads && task < MOST_TASKS);
    job->runs[task]++;
    job->by_thread[thread]++;
    sched_yield(); /* so that others take part even on a busy machine */
    job->outputs[task] = job->input + task;
}

/* Returns how many of its tasks other threads took. */
static size_t run_job(size_t number) {
    struct job job = {.threads = workers_available(1 + number % 4), .input = number};
    size_t tasks = number % (MOST_TASKS + 1) | (number % 7 == 0), total = 0;
    workers_run(job.threads, tasks, run_task, &job);
    for (size_t task = 0; task < MOST_TASKS; task++) {
        CHECK(job.runs[task] == (task < tasks));
        CHECK(job.outputs[task] == (task < tasks ? number + task : 0));
    }
    for (size_t thread = 0; thread < job.threads; thread++) {
        total += job.by_thread[thread];
    }
    CHECK(total == tasks);
    return tasks - job.by_thread[0];
}

static void run_until_helped(size_t tasks) {
    size_t helped = workers_available(2) < 2 ? tasks : 0;
    for (size_t number = 0; helped < tasks; number++) {
        CHECK(number < 10000000);
        helped += run_job(number);
    }
}

static void *call_repeatedly(void *unused) {
    for (size_t number = 0; number < 100; number++) {
        run_job(number);
    }
    return unused;
}

void workers_run_each_task_once(void) {
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++) {
        callers[i] = start(call_repeatedly, NULL);
    }
    for (size_t i = 0; i < CALLERS; i++) {
        pthread_join(callers[i], NULL);
    }
    run_until_helped(100);
}

static void fork_in_task(void *unused, size_t thread, size_t task) {
    (void)unused, (void)thread;
    int status;
    pid_t child = task ? -1 : fork();
    if (child == 0) {
        run_until_helped(1);
        _Exit(0);
    }
    CHECK(task || (waitpid(child, &status, 0) == child && status == 0));
}

/* The fork comes while a call has the threads, which in the child nobody would ever give up. An
 * emulator cannot start threads in the child of a process that has several, so none is running. */
void a_forked_child_starts_its_own_workers(void) {
    workers_run(2, 2, fork_in_task, NULL);
}
