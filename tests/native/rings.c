/* Each thread is a peer with a ticket of its own, locked as a process would lock it. */
#include "harness.h"

#include "futex.h"
#include "ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define SLOTS 4
#define WORDS 256
#define WRITERS 2
#define READERS 2
#define ROLLOUTS 1000 /* of each writer */

struct bench {
    struct ring ring;
    struct check check;
    struct checklist checks;
    word tickets, writers_done, read; /* relaxed, so that they order nothing for ThreadSanitizer */
    uint8_t times_read[WRITERS][ROLLOUTS];
    word writers_begun;
};

static struct bench *new_bench(bool drop_oldest) {
    struct bench *bench = scratch(sizeof *bench);
    bench->check = (struct check)FINITE_FLOATS(0, WORDS);
    bench->checks = (struct checklist){1, 1, &bench->check, &bench->check};
    bench->ring = (struct ring){
        .slot_count = SLOTS,
        .slot_bytes = WORDS * sizeof(uint32_t),
        .drop_oldest = drop_oldest,
        .checks = &bench->checks,
        .probe_descriptor = memfd_create("locks", 0),
        .control = scratch(CONTROL_WORD_COUNT * sizeof(word)),
        .findings = scratch(sizeof(struct findings)),
        .slots = scratch(SLOTS * sizeof(struct slot)),
        .data = scratch(SLOTS * WORDS * sizeof(uint32_t)),
    };
    return bench;
}

/* Closing the descriptor that it returns is the peer's death. */
static int join(struct bench *bench, struct ring *ring) {
    char path[64];
    *ring = bench->ring;
    ring->ticket = count_up(&bench->tickets, 1) + 1;
    snprintf(path, sizeof path, "/proc/self/fd/%d", ring->probe_descriptor);
    int liveness_lock = open(path, O_RDWR);
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)ring->ticket, .l_len = 1};
    CHECK(fcntl(liveness_lock, F_OFD_SETLK, &lock) == 0);
    return liveness_lock;
}

static uint32_t *words_of(const struct ring *ring, const struct lease *lease) {
    return (uint32_t *)(ring->data + lease->slot * ring->slot_bytes);
}

static bool is_poisoned(const struct label *label) {
    return label->serial % 7 == 3;
}

static uint32_t word_for(const struct label *label, size_t index) {
    return index == WORDS - 1 && is_poisoned(label)
               ? NAN_BITS
               : (uint32_t)(label->serial * WRITERS + label->writer);
}

/* These threads poll, since a signal would order their accesses even if the hand-over did not. */
static void *write_rollouts(void *argument) {
    struct bench *bench = argument;
    struct ring ring;
    struct lease lease;
    int liveness_lock = join(bench, &ring);
    uint64_t writer = count_up(&bench->writers_begun, 1);
    for (uint64_t serial = 0; serial < ROLLOUTS; serial++) {
        while (!ring_lease_free(&ring, &lease)) {
            sched_yield();
        }
        lease.label = (struct label){.writer = writer, .serial = serial};
        for (size_t i = 0; i < WORDS; i++) {
            words_of(&ring, &lease)[i] = word_for(&lease.label, i);
        }
        if (serial % 8 == 0) {
            sched_yield();
        }
        CHECK(ring_publish(&ring, &lease));
    }
    atomic_fetch_add(&bench->writers_done, 1);
    close(liveness_lock);
    return NULL;
}

static void *read_rollouts(void *argument) {
    struct bench *bench = argument;
    struct ring ring;
    struct lease lease;
    int liveness_lock = join(bench, &ring);
    uint64_t next_serial[WRITERS] = {0};
    for (bool last_look = false;;) {
        if (!ring_lease_filled(&ring, 0, &lease)) {
            if (last_look) {
                break;
            }
            last_look = load_acquire(&bench->writers_done) == WRITERS;
            sched_yield();
            continue;
        }
        const struct label *label = &lease.label;
        CHECK(label->serial >= next_serial[label->writer]);
        CHECK(bench->times_read[label->writer][label->serial]++ == 0);
        next_serial[label->writer] = label->serial + 1;
        enum verdict verdict = ring_verdict(&ring, &lease);
        verdict = verdict ? verdict : ring_scan(&ring, &lease);
        CHECK(verdict == (is_poisoned(label) ? VERDICT_BAD : VERDICT_CLEAN));
        for (size_t i = 0; i < WORDS; i++) {
            CHECK(words_of(&ring, &lease)[i] == word_for(label, i));
        }
        count_up(&bench->read, 1);
        ring_release(&ring, &lease);
    }
    close(liveness_lock);
    return NULL;
}

static void *judge_rollouts(void *argument) {
    struct bench *bench = argument;
    struct lease seen;
    enum verdict verdict;
    for (size_t turn = 0; load_relaxed(&bench->writers_done) < WRITERS; turn++) {
        if (ring_peek(&bench->ring, turn % SLOTS, &seen) && !ring_verdict(&bench->ring, &seen) &&
            (verdict = ring_scan(&bench->ring, &seen))) {
            CHECK(verdict == (is_poisoned(&seen.label) ? VERDICT_BAD : VERDICT_CLEAN));
            ring_store_verdict(&bench->ring, &seen, verdict);
        } else if (turn % 64 == 0) {
            sched_yield();
        }
    }
    return NULL;
}

static void run_peers(struct bench *bench) {
    pthread_t threads[WRITERS + READERS];
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        threads[i] = start(i < READERS ? read_rollouts : write_rollouts, bench);
    }
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        pthread_join(threads[i], NULL);
    }
    uint64_t dropped = load_relaxed(&bench->ring.control[DROPPED]);
    CHECK(load_relaxed(&bench->read) + dropped == WRITERS * ROLLOUTS);
    CHECK(bench->ring.drop_oldest || !dropped);
    close(bench->ring.probe_descriptor);
}

void slots_change_hands_whole_and_in_order(void) {
    run_peers(new_bench(false));
}

void dropping_ring_accounts_for_every_rollout(void) {
    run_peers(new_bench(true));
}

void guard_judges_slots_without_a_lease(void) {
    struct bench *bench = new_bench(true);
    pthread_t guard = start(judge_rollouts, bench);
    run_peers(bench);
    pthread_join(guard, NULL);
}

void only_dead_holders_lose_their_slots(void) {
    struct bench *bench = new_bench(false);
    struct ring holder, waiter;
    struct lease lease = {0};
    int holder_liveness_lock = join(bench, &holder), waiter_liveness_lock = join(bench, &waiter);
    for (size_t i = 0; i < SLOTS; i++) {
        CHECK(ring_lease_free(&holder, &lease));
    }
    CHECK(ring_publish(&holder, &lease) && ring_lease_filled(&holder, 0, &lease));
    CHECK(!ring_lease_free(&waiter, &lease));
    close(holder_liveness_lock);
    CHECK(!ring_lease_filled(&waiter, 0, &lease));
    for (size_t i = 0; i < SLOTS; i++) {
        CHECK(ring_lease_free(&waiter, &lease));
    }
    CHECK(!ring_lease_free(&waiter, &lease));
    close(waiter_liveness_lock);
    close(bench->ring.probe_descriptor);
}

#define PASSES 300

struct relay {
    word signals[2];
    uint64_t baton; /* plain: only the signals order it */
};

/* Each notification adds 2 to a signal. */
static void take_turns(struct relay *relay, uint64_t side) {
    for (uint64_t pass = 0, seen; pass < PASSES; pass++) {
        while ((seen = signal_read(&relay->signals[side])) / 2 < pass + side) {
            signal_wait(&relay->signals[side], seen, LONGEST_SLEEP_NS);
        }
        CHECK(relay->baton++ == 2 * pass + side);
        if (pass % 10 == 0) {
            usleep(200); /* longer than the other side spins */
        }
        signal_notify(&relay->signals[!side]);
    }
}

static void *take_second_turns(void *relay) {
    take_turns(relay, 1);
    return NULL;
}

void signal_passes_data_back_and_forth(void) {
    struct relay *relay = scratch(sizeof *relay);
    pthread_t other = start(take_second_turns, relay);
    take_turns(relay, 0);
    pthread_join(other, NULL);
    CHECK(relay->baton == 2 * PASSES);
}
