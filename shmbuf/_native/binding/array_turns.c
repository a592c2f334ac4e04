#include "array_turns.h"

#include <pthread.h>
#include <unistd.h>

#define PAUSE_US 100

static struct array_turn *latest; /* the GIL protects this list */
static word holding_forks;

static void before_fork(void) {
    while (load_acquire(&holding_forks)) { /* [filled] */
        usleep(PAUSE_US);
    }
}

static void in_forked_child(void) {
    latest = NULL;
    store_relaxed(&holding_forks, 0);
}

bool array_turns_install(void) {
    return pthread_atfork(before_fork, NULL, in_forked_child) == 0;
}

void forks_hold(void) {
    count_up(&holding_forks, 1);
}

void forks_allow(void) {
    atomic_fetch_sub_explicit(&holding_forks, 1, memory_order_release); /* [filled] */
}

/* Whether both put some field into the same array. */
static bool share_an_array(const struct transfer *one, const struct transfer *other) {
    for (size_t i = 0, j = 0; i < one->count && j < other->count;) {
        const struct array_copy *left = &one->arrays[i], *right = &other->arrays[j];
        if (left->data == right->data && left->elements) {
            return true;
        }
        i += left->offset <= right->offset;
        j += right->offset <= left->offset;
    }
    return false;
}

static bool must_wait(const struct array_turn *turn) {
    for (const struct array_turn *other = turn->earlier; other; other = other->earlier) {
        if (share_an_array(turn->transfer, other->transfer)) {
            return true;
        }
    }
    return false;
}

void array_turn_take(struct array_turn *turn, const struct transfer *transfer) {
    *turn = (struct array_turn){transfer, latest};
    latest = turn;
    while (must_wait(turn)) {
        RUN_WITHOUT_GIL(true, usleep(PAUSE_US));
    }
}

void array_turn_end(struct array_turn *turn) {
    struct array_turn **link = &latest;
    while (*link != turn) {
        link = &(*link)->earlier;
    }
    *link = turn->earlier;
}
