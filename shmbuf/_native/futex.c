#include "futex.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef F_OFD_GETLK /* conda's compilers have older headers, which lack it */
#define F_OFD_GETLK 36
#endif

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the futex is a signal's low half");

/* About the cost of sleeping and being woken, so that spinning at most doubles it. */
#define SPIN_NS 20000
/* A yield that returns faster than this means that no other thread wanted the core. */
#define IDLE_YIELD_NS 1500
#define PAUSING_NS 5000
/* A yield that takes longer gave a whole time slice to a busy thread, such as a learner's. Other
 * waiters take their turns within a yield too, and share that loss. */
#define LONG_YIELD_NS(waiters) (1000000 + 40000 * (waiters))
#define LONG_YIELD_POINTS 4 /* a short one takes one point away */
#define POINTS_TO_REST 12
#define REST_PER_YIELD 64
#define LONGEST_REST_NS 250000000

/* What this thread's last yields showed about its core. */
static _Thread_local struct core_use {
    bool is_alone;
    unsigned points;
    uint64_t rest_until_ns; /* no spinning before then */
} core_use;

uint64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t clock_ns(void) {
    return read_clock(CLOCK_MONOTONIC);
}

uint64_t coarse_clock_ns(void) {
    return read_clock(CLOCK_MONOTONIC_COARSE);
}

/* What a waiter watches. */
struct watch {
    word *signal;
    uint64_t seen;
    struct condition condition;
};

static bool has_changed(const struct watch *watch) {
    return (load_relaxed(watch->signal) | 1) != (watch->seen | 1) ||
           (watch->condition.holds && watch->condition.holds(watch->condition.context));
}

static bool changes_while_pausing(const struct watch *watch) {
    for (int i = 0; i < 8; i++) {
        if (has_changed(watch)) {
            return true;
        }
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    return false;
}

/* Beside a busy thread, many yields cost milliseconds each, whereas a sleeper is woken at once. So
 * a thread rests from spinning for as long as over a fifth of its yields are long. */
static void note_yield(struct core_use *use, size_t waiters, uint64_t took_ns, uint64_t now_ns) {
    use->is_alone = took_ns < IDLE_YIELD_NS;
    if (took_ns >= LONG_YIELD_NS(waiters)) {
        if ((use->points += LONG_YIELD_POINTS) >= POINTS_TO_REST) {
            use->points = POINTS_TO_REST / 2; /* so that one more alone does not renew the rest */
            use->rest_until_ns = now_ns + MIN(REST_PER_YIELD * took_ns, LONGEST_REST_NS);
        }
    } else if (use->points) {
        use->points--;
    }
}

/* Spins until the signal changes, and keeps `now_ns` up to date. Unless it has its core to itself,
 * it yields rather than pauses, so that the notifier can run when both share one. */
static bool changes_while_spinning(const struct watch *watch, uint64_t *now_ns, uint64_t most_ns) {
    struct core_use *use = &core_use;
    uint64_t start_ns = *now_ns;
    while (!has_changed(watch)) {
        uint64_t before_ns = *now_ns;
        if (before_ns - start_ns >= most_ns || before_ns < use->rest_until_ns) {
            return false;
        }
        if (!use->is_alone || before_ns - start_ns >= PAUSING_NS) {
            sched_yield();
            *now_ns = clock_ns();
            note_yield(use, watch->condition.waiters, *now_ns - before_ns, *now_ns);
        } else if (!changes_while_pausing(watch)) {
            *now_ns = clock_ns();
        }
    }
    return true;
}

static void sleep_unless_changed(const struct watch *watch, uint64_t most_ns) {
    atomic_fetch_or(watch->signal, 1);
    atomic_thread_fence(memory_order_seq_cst); /* [asleep] */
    if (!has_changed(watch)) {
        struct timespec timeout = {.tv_nsec = (long)MIN(most_ns, LONGEST_SLEEP_NS)};
        CRASH_POINT("signal.asleep");
        syscall(SYS_futex, watch->signal, FUTEX_WAIT, (uint32_t)(watch->seen | 1), &timeout, NULL,
                0);
    }
}

void signal_sleep(word *signal, uint64_t seen, uint64_t most_ns) {
    sleep_unless_changed(&(struct watch){.signal = signal, .seen = seen}, most_ns);
}

uint64_t signal_wait_for(word *signal, uint64_t seen, struct condition condition,
                         uint64_t most_ns) {
    struct watch watch = {signal, seen, condition};
    uint64_t start_ns = clock_ns(), now_ns = start_ns;
    if (!changes_while_spinning(&watch, &now_ns, MIN(most_ns, SPIN_NS)) &&
        most_ns > now_ns - start_ns) {
        sleep_unless_changed(&watch, most_ns - (now_ns - start_ns));
        now_ns = clock_ns();
    }
    return now_ns - start_ns;
}

void signal_notify(word *signal) {
    uint64_t old = load_relaxed(signal);
    while (!atomic_compare_exchange_weak(signal, &old, (old | 1) + 1)) { /* [signal] */
    }
    CRASH_POINT("signal.changed");
    if (old & 1) {
        syscall(SYS_futex, signal, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

bool byte_is_locked(int descriptor, uint64_t byte) {
    struct flock probe = {.l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1};
    /* In doubt the holder counts as alive: waiting is safe, and taking its slot is not. */
    return fcntl(descriptor, F_OFD_GETLK, &probe) != 0 || probe.l_type != F_UNLCK;
}
