/* statm is quick, but counts a page once for each process that shares it. Pss_Anon counts it once,
 * but is too slow for the monitor to wait for. So the heaps are the sum of statm less `duplicates`,
 * which a separate thread measures whenever that figure may be far enough off. Between
 * measurements, `duplicates` is estimated. A fork adds what the child starts with, so that it does
 * not look like growth. A heap that shrinks is taken to have lost shared pages first, so that it
 * does not show room that is not there. */
#include "job_heaps.h"

#include "../futex.h"
#include "kernel_files.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* The descriptors are the user's, who may have only 1,024. Later members are read by path. */
#define MOST_MEMBERS_KEPT_OPEN 48
/* A child of vfork has its parent's very memory, which Pss would count twice, until it execs. */
#define NEWBORN_NS UINT64_C(30000000)
#define LEAST_ERROR (UINT64_C(1) << 20)
/* The pause after a measurement, as a multiple of the CPU time that it took. */
#define URGENT_PAUSE 4
#define ON_REQUEST_PAUSE 100
#define ROUTINE_PAUSE 1000

struct member {
    pid_t pid, parent;
    int statm, stat;
    struct process_size size;
    uint64_t shared;    /* at most this much of its heap is in other heaps too */
    uint64_t excess;    /* how far its heap is above its proportional share */
    uint64_t lowest;    /* its smallest heap since it began to share, or 0 if it does not */
    uint64_t forked_ns; /* when it was found, until its share has been measured */
    uint64_t swap_excess;
    bool is_fork;                                               /* and has not called exec since */
    uint64_t fault_bytes, highest, heap_then, fault_bytes_then; /* then: at the last measurement */
};

struct job_heaps {
    pid_t owner;
    pthread_mutex_t lock; /* over all below */
    pthread_cond_t wanted;
    pthread_t thread;
    bool has_thread, is_wanted, is_ending, has_measured, overcounts;
    struct newcomers newcomers;
    struct member *members;
    size_t count, room, kept_open;
    struct process_size sum;
    uint64_t duplicates,
        guessed; /* `guessed` is how far they have moved since they were measured */
    uint64_t forked_bytes, changes; /* both only rise */
    uint64_t faults_read_ns, measured_ns, measuring_took_ns;
};

static struct member *find(struct job_heaps *job, pid_t pid) {
    for (size_t i = 0; i < job->count; i++) {
        if (job->members[i].pid == pid) {
            return &job->members[i];
        }
    }
    return NULL;
}

static void close_member(struct job_heaps *job, const struct member *member) {
    if (member->statm >= 0) {
        close(member->statm);
        job->kept_open--;
    }
    if (member->stat >= 0) {
        close(member->stat);
    }
}

/* Returns false if the process is gone. After any other failure its last size stands. */
static bool update(struct job_heaps *job, struct member *member) {
    bool is_gone = !process_read_size(member->pid, member->statm, &member->size) && errno == ESRCH;
    if (is_gone) {
        member->size = (struct process_size){0, 0};
    }
    uint64_t lost = MIN(member->shared, minus(member->lowest, member->size.heap));
    member->shared -= lost;
    member->excess = minus(member->excess, lost);
    job->duplicates = minus(job->duplicates, lost);
    job->guessed += lost;
    job->changes += lost >= LEAST_ERROR;
    member->lowest = MIN(member->lowest, member->size.heap);
    member->highest = MAX(member->highest, member->size.heap);
    return !is_gone;
}

static void read_faults(struct member *member) {
    struct process_status status;
    if (member->stat < 0 && member->statm >= 0) {
        member->stat = process_open(member->pid, "stat");
    }
    if (!process_read_status(member->pid, member->stat, &status)) {
        return;
    }
    member->fault_bytes = status.fault_bytes;
    if (member->is_fork && !status.is_forked) { /* all of its new memory is its own */
        member->is_fork = false;
        member->excess = member->swap_excess = member->forked_ns = 0;
        process_read_size(member->pid, member->statm, &member->size);
    }
}

static void start_over(struct member *member) {
    read_faults(member);
    member->fault_bytes_then = member->fault_bytes;
    member->highest = member->heap_then = member->size.heap;
}

static void guess_excess(struct job_heaps *job, struct member *child, uint64_t inherited) {
    child->excess = child->lowest = inherited;
    child->swap_excess = UNLIMITED;
    child->forked_ns = clock_ns();
    job->guessed += inherited;
}

static void share(struct job_heaps *job, struct member *parent, struct member *child) {
    uint64_t before = parent->size.heap;
    update(job, parent);
    child->shared = MIN(child->size.heap, parent->size.heap);
    /* The parent may have shrunk since it forked, and one that is exiting shows no heap at all. */
    uint64_t inherited = parent->size.heap ? MAX(before, parent->size.heap) : UNLIMITED;
    guess_excess(job, child, MIN(child->size.heap, inherited));
    if (!parent->shared) {
        start_over(parent);
    }
    parent->shared = MAX(parent->shared, child->shared);
    parent->lowest = MAX(parent->lowest, child->shared);
    job->duplicates += child->shared;
    job->forked_bytes += child->shared;
    job->changes++;
}

/* The status is read before the size: a process that has called exec has its new memory by then. */
static bool join(struct job_heaps *job, pid_t pid, const struct process_status *status) {
    if (job->count == job->room) {
        struct member *more = reallocarray(job->members, 2 * job->room + 16, sizeof *more);
        if (!more) {
            return false;
        }
        job->members = more;
        job->room = 2 * job->room + 16;
    }
    struct member *member = &job->members[job->count++], *parent;
    *member = (struct member){.pid = pid, .parent = status->parent, .statm = -1, .stat = -1};
    if (job->kept_open < MOST_MEMBERS_KEPT_OPEN) {
        job->kept_open += (member->statm = process_open(pid, "statm")) >= 0;
    }
    update(job, member);
    member->is_fork = status->is_forked;
    member->heap_then = member->size.heap;
    member->fault_bytes = member->fault_bytes_then = status->fault_bytes;
    if (job->has_measured && status->is_forked && (parent = find(job, status->parent))) {
        share(job, parent, member);
    }
    return true;
}

static bool meet(void *context, pid_t pid) {
    struct job_heaps *job = context;
    struct process_status status;
    return !find(job, pid) && process_read_status(pid, -1, &status) && !status.is_thread &&
           find(job, status.parent) && join(job, pid, &status);
}

static void poll_members(struct job_heaps *job) {
    newcomers_visit(&job->newcomers, meet, job);
    struct process_size sum = {0, 0};
    uint64_t shared = 0, most_shared = 0;
    for (size_t i = job->count; i-- > 0;) {
        struct member *member = &job->members[i];
        if (!update(job, member)) {
            close_member(job, member);
            *member = job->members[--job->count];
            continue;
        }
        sum.heap = plus(sum.heap, member->size.heap);
        sum.resident = plus(sum.resident, member->size.resident);
        shared += member->shared;
        most_shared = MAX(most_shared, member->shared);
    }
    /* One copy of a shared page is no duplicate. */
    job->duplicates = MIN(job->duplicates, shared - most_shared);
    sum.heap = minus(sum.heap, job->duplicates);
    job->sum = job->count ? sum : (struct process_size){UNLIMITED, UNLIMITED};
}

struct sample {
    pid_t pid;
    uint64_t excess, swap_excess;
    bool is_read;
};

static bool is_vforked(struct job_heaps *job, const struct member *member,
                       const struct sample *sample) {
    const struct member *parent = find(job, member->parent);
    uint64_t heap = member->size.heap;
    return member->forked_ns && sample->is_read && sample->excess == 0 && parent &&
           MAX(heap, parent->size.heap) - MIN(heap, parent->size.heap) <= heap / 16;
}

/* If the job changed while it was measured, the result can only bound the duplicates. */
static void apply(struct job_heaps *job, const struct sample *samples, size_t count,
                  uint64_t unmeasured, bool is_exact) {
    uint64_t measured = 0;
    for (size_t i = 0; i < count; i++) {
        struct member *member = find(job, samples[i].pid);
        measured += samples[i].excess;
        if (member && is_vforked(job, member, &samples[i])) {
            unmeasured += member->shared;
        } else if (member) {
            member->excess = samples[i].excess;
            member->swap_excess = samples[i].swap_excess;
            member->forked_ns = 0;
            job->overcounts |= !samples[i].is_read && member->is_fork && member->size.heap;
        }
    }
    if (unmeasured || !is_exact) {
        job->duplicates = MIN(job->duplicates, measured + unmeasured);
        job->guessed = MAX(job->guessed, LEAST_ERROR);
        return;
    }
    job->duplicates = measured;
    job->guessed = 0;
    for (size_t i = 0; i < count; i++) {
        struct member *member = find(job, samples[i].pid);
        if (member) {
            /* At least half of each shared page is in the excess. */
            member->shared = MIN(member->size.heap, 2 * samples[i].excess);
            member->lowest = member->shared ? MAX(member->lowest, member->shared) : 0;
        }
    }
}

/* Called with the lock, which it gives up while the kernel counts. */
static void measure(struct job_heaps *job) {
    uint64_t started = read_clock(CLOCK_THREAD_CPUTIME_ID);
    poll_members(job);
    struct sample *samples = calloc(job->count + 1, sizeof *samples);
    if (!samples) {
        return;
    }
    uint64_t now = clock_ns(), changes = job->changes, forked = job->forked_bytes;
    uint64_t newborn = 0;
    size_t count = 0;
    for (size_t i = 0; i < job->count; i++) {
        struct member *member = &job->members[i];
        if (member->forked_ns && now < member->forked_ns + NEWBORN_NS) {
            newborn += member->excess;
        } else if (member->highest && (member->lowest || !job->has_measured)) {
            samples[count++].pid = member->pid;
            member->lowest = job->has_measured ? member->lowest : member->size.heap;
            start_over(member);
        }
    }
    pthread_mutex_unlock(&job->lock);
    for (size_t i = 0; i < count; i++) {
        samples[i].is_read =
            process_read_excess(samples[i].pid, &samples[i].excess, &samples[i].swap_excess);
    }
    pthread_mutex_lock(&job->lock);
    poll_members(job);
    apply(job, samples, count, newborn + job->forked_bytes - forked,
          job->changes == changes || !job->has_measured);
    free(samples);
    job->has_measured = true;
    job->measured_ns = clock_ns();
    job->measuring_took_ns = read_clock(CLOCK_THREAD_CPUTIME_ID) - started;
}

static void *measure_when_wanted(void *context) {
    struct job_heaps *job = context;
    pthread_mutex_lock(&job->lock);
    while (!job->is_ending) {
        if (job->is_wanted) {
            measure(job);
            job->is_wanted = false;
        } else {
            pthread_cond_wait(&job->wanted, &job->lock);
        }
    }
    pthread_mutex_unlock(&job->lock);
    return NULL;
}

/* Returns how wrong the duplicates may be. Copying on write shows only as faults that bring no
 * growth. Those are read as often as 1 GB/s of it could take a quarter of the headroom. */
static uint64_t possible_error(struct job_heaps *job, uint64_t headroom, uint64_t now) {
    bool is_due = now - job->faults_read_ns >= MIN(headroom / 4, UINT64_C(1000000000));
    uint64_t sum = job->guessed;
    for (size_t i = 0; i < job->count; i++) {
        struct member *member = &job->members[i];
        if (is_due && (member->shared || member->forked_ns)) {
            read_faults(member);
        }
        uint64_t faulted = minus(member->fault_bytes, member->fault_bytes_then);
        uint64_t copied = minus(faulted, minus(member->size.heap, member->heap_then));
        sum += MIN(member->shared, MAX(copied, minus(member->highest, member->size.heap)));
    }
    job->faults_read_ns = is_due ? now : job->faults_read_ns;
    return sum;
}

static void measure_if_due(struct job_heaps *job, uint64_t headroom, uint64_t usual_pause) {
    uint64_t now = clock_ns(), error = possible_error(job, headroom, now);
    uint64_t pause = error > headroom / 8 ? URGENT_PAUSE : usual_pause;
    if (error >= LEAST_ERROR && now >= job->measured_ns + pause * job->measuring_took_ns) {
        job->has_thread = job->has_thread || !start_thread(&job->thread, measure_when_wanted, job);
        job->is_wanted = true;
        pthread_cond_signal(&job->wanted);
    }
}

struct process_size job_heaps_read(struct job_heaps *job, uint64_t headroom) {
    if (getpid() != job->owner) {
        return job->sum;
    }
    pthread_mutex_lock(&job->lock);
    poll_members(job);
    measure_if_due(job, headroom, ROUTINE_PAUSE);
    struct process_size sum = job->sum;
    pthread_mutex_unlock(&job->lock);
    return sum;
}

/* Returns the new member, or NULL if the job has it already or it is gone. */
static struct member *add_member(struct job_heaps *job, pid_t pid) {
    struct process_status status;
    bool added =
        !find(job, pid) && process_read_status(pid, -1, &status) && join(job, pid, &status);
    return added ? &job->members[job->count - 1] : NULL;
}

static void fill_in(struct job_heaps *job, struct process_heap *heaps, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const struct member *member = find(job, heaps[i].pid);
        heaps[i].bytes = member ? minus(member->size.heap, member->excess) : 0;
        heaps[i].swap_excess = member ? member->swap_excess : UNLIMITED;
    }
}

void job_heaps_measure(struct job_heaps *job, struct process_heap *heaps, size_t count) {
    if (getpid() != job->owner) {
        return;
    }
    pthread_mutex_lock(&job->lock);
    for (size_t i = 0; i < count; i++) {
        add_member(job, heaps[i].pid);
    }
    if (!job->has_measured) {
        measure(job);
    }
    poll_members(job);
    measure_if_due(job, UNLIMITED, ON_REQUEST_PAUSE);
    fill_in(job, heaps, count);
    pthread_mutex_unlock(&job->lock);
}

struct heap_accuracy job_heaps_follow(struct job_heaps *job, struct process_heap *heaps,
                                      size_t count, bool walk) {
    pthread_mutex_lock(&job->lock);
    for (size_t i = 0; i < count; i++) {
        struct member *added = add_member(job, heaps[i].pid);
        if (added && added->is_fork && !added->forked_ns) { /* such as an orphan */
            guess_excess(job, added, added->size.heap);
        }
    }
    if (walk || !job->has_measured) {
        measure(job);
    } else {
        poll_members(job);
    }
    uint64_t error = possible_error(job, 0, clock_ns()), excess = 0, guessed = 0;
    size_t unmeasured = 0;
    for (const struct member *member = job->members; member < job->members + job->count; member++) {
        excess += member->excess;
        guessed += member->forked_ns ? member->excess : 0;
        unmeasured += member->forked_ns && member->excess;
    }
    fill_in(job, heaps, count);
    struct heap_accuracy accuracy = {MIN(MAX(error, guessed), excess), unmeasured, job->overcounts};
    pthread_mutex_unlock(&job->lock);
    return accuracy;
}

struct job_heaps *job_heaps_new(void) {
    struct job_heaps *job = malloc(sizeof *job);
    if (job) {
        *job = (struct job_heaps){.owner = getpid(),
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .wanted = PTHREAD_COND_INITIALIZER};
        newcomers_open(&job->newcomers);
    }
    return job;
}

void job_heaps_free(struct job_heaps *job) {
    if (getpid() != job->owner) {
        return; /* the fork may have caught the members halfway through a change */
    }
    pthread_mutex_lock(&job->lock);
    job->is_ending = true;
    pthread_cond_signal(&job->wanted);
    pthread_mutex_unlock(&job->lock);
    if (job->has_thread) {
        pthread_join(job->thread, NULL);
    }
    if (job->newcomers.loadavg >= 0) {
        close(job->newcomers.loadavg);
    }
    for (size_t i = 0; i < job->count; i++) {
        close_member(job, &job->members[i]);
    }
    free(job->members);
    free(job);
}
