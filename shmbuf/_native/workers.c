#include "workers.h"

#include "futex.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>

#define STACK_BYTES ((size_t)512 << 10)
#define MOST_CPUS 8192
#define SPINS_BEFORE_YIELDING 2000
/* The word `offer` has the threads that may take part, above the tasks that nobody has taken. */
#define TASK_BITS 32

typedef cpu_set_t cpu_mask[MOST_CPUS / CPU_SETSIZE];

/* One call at a time has the threads, and `taken` guards all but the atomic words. Whoever has
 * taken a task may read the job, which lasts until every task is done. */
static struct {
    _Alignas(CACHE_LINE) word offer;
    word signal;
    _Alignas(CACHE_LINE) word done;
    _Alignas(CACHE_LINE) word taken;
    void (*run)(void *context, size_t thread, size_t task);
    void *context;
    size_t started;
    pthread_t threads[MOST_THREADS];
    cpu_mask cpus;
} pool;

static void forget_threads(void) {
    memset(&pool, 0, sizeof pool);
}

__attribute__((constructor)) static void register_fork_handler(void) {
    pthread_atfork(NULL, NULL, forget_threads);
}

static void take_tasks(size_t thread) {
    uint64_t offer = load_relaxed(&pool.offer);
    while ((uint32_t)offer && thread < offer >> TASK_BITS) {
        if (atomic_compare_exchange_weak_explicit(&pool.offer, &offer, offer - 1,
                                                  memory_order_acquire, /* [offer] */
                                                  memory_order_relaxed)) {
            pool.run(pool.context, thread, (uint32_t)offer - 1);
            atomic_fetch_add_explicit(&pool.done, 1, memory_order_release); /* [done] */
            offer = load_relaxed(&pool.offer);
        }
    }
}

static void *serve(void *thread) {
    for (;;) {
        uint64_t seen = signal_read(&pool.signal);
        take_tasks((size_t)thread);
        signal_wait(&pool.signal, seen, LONGEST_SLEEP_NS);
        while ((signal_read(&pool.signal) | 1) == (seen | 1)) {
            signal_sleep(&pool.signal, seen, LONGEST_SLEEP_NS);
        }
    }
    return NULL;
}

/* Where the system refuses a thread, the others do its share. */
static void start_threads(size_t count) {
    sigset_t all, before;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.started < count && pthread_create(&pool.threads[pool.started], &attributes, serve,
                                                  (void *)(pool.started + 1)) == 0) {
        pthread_setname_np(pool.threads[pool.started++], "shmbuf-gather");
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

static bool take_pool(void) {
    return !atomic_exchange_explicit(&pool.taken, 1, memory_order_acquire); /* [workers] */
}

static void leave_pool(void) {
    store_release(&pool.taken, 0); /* [workers] */
}

size_t workers_available(size_t wanted) {
    cpu_mask cpus;
    if (wanted < 2 || sched_getaffinity(0, sizeof cpus, cpus) != 0) {
        return 1;
    }
    size_t count = MIN(MIN(wanted, MOST_THREADS), (size_t)CPU_COUNT_S(sizeof cpus, cpus));
    if (count > 1 && take_pool()) {
        if (memcmp(cpus, pool.cpus, sizeof cpus) != 0) {
            memcpy(pool.cpus, cpus, sizeof cpus);
            for (size_t i = 0; i < pool.started; i++) {
                pthread_setaffinity_np(pool.threads[i], sizeof cpus, cpus);
            }
        }
        if (pool.started < count - 1) {
            start_threads(count - 1);
        }
        leave_pool();
    }
    return count;
}

void workers_run(size_t threads, size_t tasks,
                 void (*run)(void *context, size_t thread, size_t task), void *context) {
    if (threads < 2 || tasks < 2 || !take_pool()) {
        for (size_t task = 0; task < tasks; task++) {
            run(context, 0, task);
        }
        return;
    }
    pool.run = run;
    pool.context = context;
    store_relaxed(&pool.done, 0);
    store_release(&pool.offer, (uint64_t)threads << TASK_BITS | tasks); /* [offer] */
    signal_notify(&pool.signal);
    take_tasks(0);
    for (size_t spins = 0; load_acquire(&pool.done) < tasks; spins++) { /* [done] */
        if (spins > SPINS_BEFORE_YIELDING) {
            sched_yield();
        }
    }
    leave_pool();
}
