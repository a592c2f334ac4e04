/* What the C tests share. They use the protocols and kernels alone, with no Python. */
#pragma once

#include "shared.h"

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);                \
            _Exit(1);                                                                              \
        }                                                                                          \
    } while (0)

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define NAN_BITS UINT32_C(0x7fc00000)
#define FINITE_FLOATS(at, floats)                                                                  \
    {.offset = (at),                                                                               \
     .count = (floats),                                                                            \
     .group = (floats),                                                                            \
     .width = 4,                                                                                   \
     .mask = 0x7fffffff,                                                                           \
     .limit = 0x7f7fffff}

/* Zeroed, aligned to a cache line, exactly that long, and freed when the test ends. */
void *scratch(size_t size);

pthread_t start(void *(*run)(void *), void *argument);

void copies_match_plain_loops(void);
void streams_match_plain_loops(void);
void packed_rows_match_plain_loops(void);
void scans_match_plain_loops(void);
void tree_matches_a_running_sum(void);

void lane_counts_match_its_rows(void);
void rows_go_with_their_finals(void);
void committed_rows_are_visible(void);
void lapped_readers_see_whole_rows(void);

void slots_change_hands_whole_and_in_order(void);
void dropping_ring_accounts_for_every_rollout(void);
void guard_judges_slots_without_a_lease(void);
void only_dead_holders_lose_their_slots(void);
void signal_passes_data_back_and_forth(void);

void workers_run_each_task_once(void);
void a_forked_child_starts_its_own_workers(void);
