#include "futex.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef F_OFD_GETLK /* conda's compilers come with headers from before it */
#define F_OFD_GETLK 36
#endif

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the futex is a signal's low half");

/* About the cost of sleeping and being woken, so that spinning at most doubles it. */
#define SPIN_NS 20000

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

/* Spins until the signal changes. It yields rather than pauses, so that the notifier can run when
 * both share one core. */
static bool changes_while_spinning(word *signal, uint64_t seen, uint64_t until_ns) {
    while ((load_relaxed(signal) | 1) == (seen | 1)) {
        if (clock_ns() >= until_ns) {
            return false;
        }
        sched_yield();
    }
    return true;
}

void signal_sleep(word *signal, uint64_t seen, uint64_t most_ns) {
    if ((atomic_fetch_or(signal, 1) | 1) == (seen | 1)) {
        struct timespec timeout = {.tv_nsec = (long)MIN(most_ns, LONGEST_SLEEP_NS)};
        CRASH_POINT("signal.asleep");
        syscall(SYS_futex, signal, FUTEX_WAIT, (uint32_t)(seen | 1), &timeout, NULL, 0);
    }
}

uint64_t signal_wait(word *signal, uint64_t seen, uint64_t most_ns) {
    uint64_t start = clock_ns();
    most_ns = MIN(most_ns, LONGEST_SLEEP_NS);
    if (!changes_while_spinning(signal, seen, start + MIN(most_ns, SPIN_NS)) && most_ns > SPIN_NS) {
        signal_sleep(signal, seen, most_ns - SPIN_NS);
    }
    return clock_ns() - start;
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
