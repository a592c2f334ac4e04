#include "sigbus.h"

#include "../futex.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* faulthandler, PyTorch's workers or the program may replace the handler at any time. Looking costs
 * a system call, which is too much for every small sample. */
#define LOOK_EVERY_NS 50000

struct rescue {
    sigjmp_buf jump;
    const char *start;
    size_t size;
    struct cleanup *cleanups; /* those that were there before the work began */
};

static _Thread_local struct thread {
    struct rescue *volatile rescue;
    struct cleanup *volatile cleanups;
    uint64_t next_look_ns;
} this_thread;

static struct sigaction displaced;
static word survived;

/* The displaced handler may pass the signal back to this one, as faulthandler does if it was
 * enabled after the first read. That second visit takes the default action. */
static void pass_on(int number, const siginfo_t *info) {
    struct sigaction next = displaced;
    displaced = (struct sigaction){.sa_handler = SIG_DFL};
    sigaction(number, &next, NULL);
    /* A faulting instruction runs again, and raises it anew. */
    if (info->si_code <= 0 || info->si_code == SI_KERNEL || info->si_code == BUS_MCEERR_AO) {
        raise(number);
    }
}

static void on_sigbus(int number, siginfo_t *info, __attribute__((unused)) void *interrupted) {
    struct rescue *rescue = info->si_code == BUS_ADRERR ? this_thread.rescue : NULL;
    if (!rescue || (uintptr_t)info->si_addr - (uintptr_t)rescue->start >= rescue->size) {
        pass_on(number, info);
        return;
    }
    /* The thread was in this library's own code, so it holds no lock of malloc's. */
    for (struct cleanup *cleanup; (cleanup = this_thread.cleanups) != rescue->cleanups;) {
        cleanup_pop(cleanup);
        cleanup->release(cleanup->argument);
    }
    count_up(&survived, 1);
#ifdef __x86_64__
    /* The kernel resets the floating-point mode for a handler, and only a return restores it. */
    _mm_setcsr(((ucontext_t *)interrupted)->uc_mcontext.fpregs->mxcsr);
#endif
    siglongjmp(rescue->jump, 1);
}

static void install_handler(void) {
    struct sigaction ours = {.sa_sigaction = on_sigbus, .sa_flags = SA_SIGINFO | SA_NODEFER}, found;
    sigset_t only_sigbus;
    if (sigaction(SIGBUS, &ours, &found) == 0 && found.sa_sigaction != on_sigbus) {
        displaced = found;
    }
    /* A fault in a thread that blocks the signal kills the process, whatever its handler. */
    sigemptyset(&only_sigbus);
    sigaddset(&only_sigbus, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &only_sigbus, NULL);
}

bool survive_sigbus(const char *start, size_t size, void (*work)(void *context), void *context) {
    if (!start) {
        work(context);
        return true;
    }
    struct thread *volatile thread = &this_thread;
    uint64_t now = clock_ns();
    if (now >= thread->next_look_ns) {
        install_handler();
        thread->next_look_ns = now + LOOK_EVERY_NS;
    }
    struct rescue rescue, *outer = thread->rescue;
    rescue.start = start;
    rescue.size = size;
    rescue.cleanups = thread->cleanups;
    if (sigsetjmp(rescue.jump, 0) != 0) {
        thread->rescue = outer;
        return false;
    }
    thread->rescue = &rescue;
    work(context);
    thread->rescue = outer;
    return true;
}

void cleanup_push(struct cleanup *cleanup, void (*release)(void *argument), void *argument) {
    *cleanup = (struct cleanup){release, argument, this_thread.cleanups};
    this_thread.cleanups = cleanup;
}

void cleanup_pop(const struct cleanup *cleanup) {
    this_thread.cleanups = cleanup->outer;
}

uint64_t sigbus_survived(void) {
    return load_relaxed(&survived);
}
