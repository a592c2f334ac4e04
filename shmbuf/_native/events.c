#include "events.h"

#include "kernels/random.h"

#include <string.h>
#include <time.h>

static struct entry *entry_for(struct findings *log, uint64_t number) {
    return number ? &log->latest[number % FINDINGS_KEPT] : &log->first;
}

static uint64_t seal_of(uint64_t number, const uint64_t *words) {
    uint64_t seal = scramble(number + 1);
    for (size_t i = 0; i < EVENT_WORDS; i++) {
        seal = scramble(seal ^ words[i]);
    }
    return seal;
}

void findings_halt_if_asked(struct findings *log) {
    if (load_relaxed(&log->words[GUARD_MODE]) == GUARD_HALT) {
        atomic_store(&log->words[HALTED], 1);
    }
}

void findings_append(struct findings *log, word *control, struct event about,
                     const struct finding *found, size_t total) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    about.time_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    count_up(&control[FINDINGS], total);
    for (size_t i = 0; i < MIN(total, FINDINGS_PER_RECORD); i++) {
        uint64_t words[EVENT_WORDS], number = count_up(&log->words[EVENT_COUNT], 1);
        struct entry *entry = entry_for(log, number);
        about.finding = found[i];
        memcpy(words, &about, sizeof words);
        for (size_t w = 0; w < EVENT_WORDS; w++) {
            store_relaxed(&entry->event[w], words[w]);
        }
        CRASH_POINT("findings.unsealed");
        store_release(&entry->seal, seal_of(number, words)); /* [seal] */
    }
}

bool findings_read(struct findings *log, uint64_t number, struct event *event) {
    struct entry *entry = entry_for(log, number);
    uint64_t words[EVENT_WORDS], seal = load_acquire(&entry->seal); /* [seal] */
    for (size_t w = 0; w < EVENT_WORDS; w++) {
        words[w] = load_relaxed(&entry->event[w]);
    }
    memcpy(event, words, sizeof words);
    return seal == seal_of(number, words);
}
