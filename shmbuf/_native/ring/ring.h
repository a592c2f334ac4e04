/* A ring: slots that change hands by compare-and-swap on one word each.
 *
 * The word holds a slot's phase, its holder's ticket and its generation, so there is no moment at
 * which a slot is taken and its holder unknown. Whoever finds the holder dead frees the slot. The
 * generation grows whenever writing starts, which lets the guard read without a lease.
 *
 * A reader *settles* a rollout when it counts it as read, dropped, stale or quarantined. It may
 * then keep the slot for the views that it still has, and such a slot is *withheld*. */
#pragma once

#include "../events.h"

#define PHASES(X) X(SLOT_FREE, 0) X(SLOT_WRITING, 1) X(SLOT_FILLED, 2) X(SLOT_READING, 3)
enum { PHASES(AS_ENUMERATOR) };

/* Says what a slot holds. It is written under the writer's lease. */
struct label {
    uint64_t sequence; /* the order of publication over all writers, from 0 */
    uint64_t version, writer, ticket;
    uint64_t serial; /* the order within one writer's rollouts */
};

struct slot {
    _Alignas(CACHE_LINE) word state;
    word sequence, version, writer, ticket, serial;
    word published;                    /* the generation that the label is about; 0 once masked */
    word reported;                     /* the latest generation whose findings are in the log */
    _Alignas(CACHE_LINE) word verdict; /* the guard's: generation << 1 | bad */
    word settled;                      /* the latest generation that a reader has counted */
};

struct ring {
    size_t slot_count, slot_bytes;
    size_t most_withheld; /* by all readers together */
    bool drop_oldest;
    const struct checklist *checks;
    uint64_t buffer_index, ticket;
    int probe_descriptor;

    word *control;
    struct findings *findings;
    struct slot *slots;
    char *data;
};

struct lease {
    size_t slot;
    char *data; /* its holder may point this at another mapping of the slot */
    uint64_t state;
    struct label label;
};

static inline uint64_t phase_of(uint64_t state) {
    return state & 3;
}

static inline uint64_t generation_of(uint64_t state) {
    return state >> 32;
}

/* Taking and ending leases. None of these waits. */
bool ring_lease_free(struct ring *ring, struct lease *lease);
bool ring_lease_filled(struct ring *ring, uint64_t min_version, struct lease *lease);
bool ring_publish(struct ring *ring, struct lease *lease);
void ring_release(struct ring *ring, const struct lease *lease);

/* Counts a reader's rollout in that control word. One whose reader dies before counts as DROPPED.
 */
void ring_settle(struct ring *ring, const struct lease *lease, size_t counter);

/* Whether a reader that has settled a rollout, and keeps the slot, must free one of its slots. */
bool ring_withholds_too_many(struct ring *ring);

/* Whether a writer would get a slot, and whether readers hold them all. Both may be out of date. */
bool ring_has_room(struct ring *ring);
bool ring_is_all_with_readers(struct ring *ring);

size_t ring_count_filled(struct ring *ring);

/* Whether no writer has ever leased a slot. */
bool ring_is_unused(struct ring *ring);

/* The rollouts that were lost with a dead holder whose slot nobody has freed yet. */
size_t ring_count_lost(struct ring *ring);

/* Ends a reader's lease and leaves the rollout to be read again, unless it has been masked. */
void ring_put_back(struct ring *ring, const struct lease *lease);

/* Looks at a slot without leasing it. False if it holds no published rollout. */
bool ring_peek(struct ring *ring, size_t slot, struct lease *seen);

/* Whether all that was read from the slot since it was seen is of that rollout, as published. */
bool ring_unchanged(struct ring *ring, const struct lease *seen);

enum verdict { VERDICT_NONE, VERDICT_CLEAN, VERDICT_BAD };

enum verdict ring_verdict(struct ring *ring, const struct lease *seen);

/* Scans, and reports a bad slot once. VERDICT_NONE if it was reused or masked meanwhile. */
enum verdict ring_scan(struct ring *ring, const struct lease *seen);

/* Records a verdict for readers to trust. Only the guard may call it. */
void ring_store_verdict(struct ring *ring, const struct lease *seen, enum verdict verdict);
