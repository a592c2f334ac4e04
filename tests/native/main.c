/* Runs every test, or with "race-free" those in which no access races by design. */
#include "harness.h"

#include "cpu.h"

static void *blocks[256];
static size_t block_count;

void *scratch(size_t size) {
    void *block;
    CHECK(block_count < COUNT_OF(blocks) && posix_memalign(&block, CACHE_LINE, size) == 0);
    return blocks[block_count++] = memset(block, 0, size);
}

pthread_t start(void *(*run)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}

enum kind { KERNEL, SEQUENTIAL, RACE_FREE, OPTIMISTIC };

#define TEST(name, kind) {#name, name, kind}
static const struct test {
    const char *name;
    void (*run)(void);
    enum kind kind;
} tests[] = {
    TEST(copies_match_plain_loops, SEQUENTIAL),
    TEST(streams_match_plain_loops, KERNEL),
    TEST(packed_rows_match_plain_loops, KERNEL),
    TEST(scans_match_plain_loops, KERNEL),
    TEST(tree_matches_a_running_sum, SEQUENTIAL),
    TEST(lane_counts_match_its_rows, KERNEL),
    TEST(rows_go_with_their_finals, SEQUENTIAL),
    TEST(committed_rows_are_visible, RACE_FREE),
    TEST(lapped_readers_see_whole_rows, OPTIMISTIC),
    TEST(slots_change_hands_whole_and_in_order, RACE_FREE),
    TEST(dropping_ring_accounts_for_every_rollout, RACE_FREE),
    TEST(guard_judges_slots_without_a_lease, OPTIMISTIC),
    TEST(only_dead_holders_lose_their_slots, SEQUENTIAL),
    TEST(signal_passes_data_back_and_forth, RACE_FREE),
    TEST(a_forked_child_starts_its_own_workers, SEQUENTIAL),
    TEST(workers_run_each_task_once, RACE_FREE),
};

int main(int count, char **arguments) {
    static const char *const level_names[] = {"baseline", "avx2", "avx512"};
    bool race_free_only = count > 1 && strcmp(arguments[1], "race-free") == 0;
    cpu_choose(VECTORS_AVX512);
    enum vectors widest = cpu_vectors;
    setlinebuf(stdout);
    for (const struct test *test = tests; test < tests + COUNT_OF(tests); test++) {
        if (race_free_only && test->kind != RACE_FREE) {
            continue;
        }
        enum vectors level = test->kind == KERNEL ? VECTORS_BASELINE : widest;
        for (; level <= widest; level++) {
            cpu_choose(level);
            test->run();
            while (block_count) {
                free(blocks[--block_count]);
            }
            printf("ok %s (%s)\n", test->name, level_names[level]);
        }
    }
    return 0;
}
