#include "ring.h"

#include "../futex.h"

/* Retry limit. Only other peers cause retries. After this many, the caller waits and tries
 * again. */
#define MOST_ATTEMPTS 10000

static uint64_t holder_of(uint64_t state) {
    return state >> 2 & (TICKET_LIMIT - 1);
}

static uint64_t state_of(uint64_t generation, uint64_t holder, uint64_t phase) {
    return generation << 32 | holder << 2 | phase;
}

/* Generation 0 means "never written" in `published`, `reported` and `verdict`. */
static uint64_t generation_after(uint64_t state) {
    return generation_of(state) % UINT32_MAX + 1;
}

static bool change_state(struct slot *slot, uint64_t from, uint64_t to) {
    return atomic_compare_exchange_strong(&slot->state, &from, to); /* [hand-over], both ways */
}

static struct label label_of(struct slot *slot) {
    return (struct label){load_relaxed(&slot->sequence), load_relaxed(&slot->version),
                          load_relaxed(&slot->writer), load_relaxed(&slot->ticket),
                          load_relaxed(&slot->serial)};
}

/* The slot in that phase with the lowest sequence number. One that was never written, or was
 * masked, has nothing for a dump and counts as lowest. */
static bool find_oldest(struct ring *ring, uint64_t phase, struct lease *found) {
    bool any = false;
    uint64_t lowest = 0;
    for (size_t index = 0; index < ring->slot_count; index++) {
        struct slot *slot = &ring->slots[index];
        uint64_t state = load_acquire(&slot->state); /* [hand-over] */
        uint64_t rank = load_relaxed(&slot->published) == generation_of(state) && state
                            ? load_relaxed(&slot->sequence) + 1
                            : 0;
        if (phase_of(state) == phase && (!any || rank < lowest)) {
            any = true;
            lowest = rank;
            found->slot = index;
            found->state = state;
        }
    }
    return any;
}

/* Finds the oldest filled slot. One pass can miss a slot that was filled behind it, and then pick a
 * later rollout of the same writer. Having seen that later one, a second pass is sure to see the
 * earlier. */
static bool find_oldest_filled(struct ring *ring, struct lease *found) {
    struct lease again;
    if (!find_oldest(ring, SLOT_FILLED, found)) {
        return false;
    }
    for (int attempt = 0; attempt < MOST_ATTEMPTS && find_oldest(ring, SLOT_FILLED, &again);
         attempt++) {
        if (again.slot == found->slot && again.state == found->state) {
            return true;
        }
        found->slot = again.slot;
        found->state = again.state;
    }
    return false;
}

static char *data_of(const struct ring *ring, size_t slot) {
    return ring->data + slot * ring->slot_bytes;
}

static bool holder_is_dead(const struct ring *ring, uint64_t state) {
    bool leased = phase_of(state) == SLOT_WRITING || phase_of(state) == SLOT_READING;
    return leased && holder_of(state) != ring->ticket &&
           !(holder_of(state) && byte_is_locked(ring->probe_descriptor, holder_of(state)));
}

/* Whether a leased slot's rollout is counted as written, and as nothing else. */
static bool is_unsettled(struct slot *slot, uint64_t state) {
    return phase_of(state) == SLOT_WRITING ? load_relaxed(&slot->published) == generation_of(state)
                                           : load_relaxed(&slot->settled) != generation_of(state);
}

static bool free_slots_of_the_dead(struct ring *ring) {
    bool freed = false;
    for (struct slot *slot = ring->slots; slot < ring->slots + ring->slot_count; slot++) {
        uint64_t state = load_acquire(&slot->state); /* [hand-over] */
        if (!holder_is_dead(ring, state)) {
            continue;
        }
        bool lost = is_unsettled(slot, state);
        CRASH_POINT("ring.holder_found_dead");
        if (change_state(slot, state, state_of(generation_of(state), 0, SLOT_FREE))) {
            count_up(&ring->control[DROPPED], lost);
            freed = true;
        }
    }
    return freed;
}

size_t ring_count_lost(struct ring *ring) {
    size_t lost = 0;
    for (struct slot *slot = ring->slots; slot < ring->slots + ring->slot_count; slot++) {
        uint64_t state = load_relaxed(&slot->state);
        /* A holder that ended its lease and then left in order has changed the state. */
        lost += holder_is_dead(ring, state) && is_unsettled(slot, state) &&
                load_relaxed(&slot->state) == state;
    }
    return lost;
}

/* Leases a free slot: the least recently filled, which leaves the most history for a dump. */
bool ring_lease_free(struct ring *ring, struct lease *lease) {
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        if (!find_oldest(ring, SLOT_FREE, lease)) {
            if (free_slots_of_the_dead(ring)) {
                continue;
            }
            if (!ring->drop_oldest || !find_oldest_filled(ring, lease)) {
                return false;
            }
        }
        struct lease old = *lease;
        lease->state = state_of(generation_after(old.state), ring->ticket, SLOT_WRITING);
        CRASH_POINT("ring.free_chosen");
        if (change_state(&ring->slots[old.slot], old.state, lease->state)) {
            fence_release(); /* [reuse] */
            CRASH_POINT("ring.write_leased");
            lease->data = data_of(ring, old.slot);
            if (phase_of(old.state) == SLOT_FILLED) {
                bool guarded = guard_is_on(ring->findings);
                count_up(&ring->control[DROPPED], 1);
                count_up(&ring->control[MISSED], guarded && !ring_verdict(ring, &old));
            }
            return true;
        }
    }
    return false;
}

bool ring_publish(struct ring *ring, struct lease *lease) {
    struct slot *slot = &ring->slots[lease->slot];
    uint64_t generation = generation_of(lease->state);
    lease->label.sequence = count_up(&ring->control[WRITTEN], 1);
    store_relaxed(&slot->sequence, lease->label.sequence);
    store_relaxed(&slot->version, lease->label.version);
    store_relaxed(&slot->writer, lease->label.writer);
    store_relaxed(&slot->ticket, ring->ticket);
    store_relaxed(&slot->serial, lease->label.serial);
    store_relaxed(&slot->published, generation);
    CRASH_POINT("ring.labelled");
    bool published = change_state(slot, lease->state, state_of(generation, 0, SLOT_FILLED));
    CRASH_POINT("ring.published");
    signal_notify(&ring->control[DATA_SIGNAL]);
    if (ring->drop_oldest) {
        signal_notify(&ring->control[ROOM_SIGNAL]);
    }
    return published;
}

bool ring_lease_filled(struct ring *ring, uint64_t min_version, struct lease *lease) {
    for (int attempt = 0; attempt < MOST_ATTEMPTS && find_oldest_filled(ring, lease); attempt++) {
        struct slot *slot = &ring->slots[lease->slot];
        uint64_t filled = lease->state;
        lease->state = state_of(generation_of(filled), ring->ticket, SLOT_READING);
        CRASH_POINT("ring.filled_chosen");
        if (!change_state(slot, filled, lease->state)) {
            continue;
        }
        CRASH_POINT("ring.read_leased");
        lease->data = data_of(ring, lease->slot);
        lease->label = label_of(slot);
        if (lease->label.version >= min_version) {
            return true;
        }
        ring_settle(ring, lease, STALE);
        ring_release(ring, lease);
    }
    return false;
}

void ring_release(struct ring *ring, const struct lease *lease) {
    CRASH_POINT("ring.releasing");
    change_state(&ring->slots[lease->slot], lease->state,
                 state_of(generation_of(lease->state), 0, SLOT_FREE));
    CRASH_POINT("ring.released");
    signal_notify(&ring->control[ROOM_SIGNAL]);
}

void ring_settle(struct ring *ring, const struct lease *lease, size_t counter) {
    store_relaxed(&ring->slots[lease->slot].settled, generation_of(lease->state));
    count_up(&ring->control[counter], 1);
    CRASH_POINT("ring.settled");
}

static size_t count_withheld(struct ring *ring) {
    size_t count = 0;
    for (struct slot *slot = ring->slots; slot < ring->slots + ring->slot_count; slot++) {
        uint64_t state = load_relaxed(&slot->state);
        count += phase_of(state) == SLOT_READING && !is_unsettled(slot, state);
    }
    return count;
}

bool ring_withholds_too_many(struct ring *ring) {
    /* Of two readers that settle at once, at least one counts both slots. */
    atomic_thread_fence(memory_order_seq_cst); /* [withheld] */
    return count_withheld(ring) > ring->most_withheld &&
           (!free_slots_of_the_dead(ring) || count_withheld(ring) > ring->most_withheld);
}

static size_t count_in_phase(struct ring *ring, uint64_t phase) {
    size_t count = 0;
    for (struct slot *slot = ring->slots; slot < ring->slots + ring->slot_count; slot++) {
        count += phase_of(load_relaxed(&slot->state)) == phase;
    }
    return count;
}

bool ring_has_room(struct ring *ring) {
    return count_in_phase(ring, SLOT_FREE) ||
           (ring->drop_oldest && count_in_phase(ring, SLOT_FILLED));
}

bool ring_is_all_with_readers(struct ring *ring) {
    return count_in_phase(ring, SLOT_READING) == ring->slot_count;
}

size_t ring_count_filled(struct ring *ring) {
    return count_in_phase(ring, SLOT_FILLED);
}

bool ring_is_unused(struct ring *ring) {
    return !load_relaxed(&ring->slots[0].state); /* which is the first to be leased */
}

void ring_put_back(struct ring *ring, const struct lease *lease) {
    struct slot *slot = &ring->slots[lease->slot];
    uint64_t generation = generation_of(lease->state);
    if (load_relaxed(&slot->published) != generation) {
        ring_release(ring, lease);
        return;
    }
    change_state(slot, lease->state, state_of(generation, 0, SLOT_FILLED));
    signal_notify(&ring->control[DATA_SIGNAL]);
    signal_notify(&ring->control[ROOM_SIGNAL]);
}

bool ring_peek(struct ring *ring, size_t index, struct lease *seen) {
    struct slot *slot = &ring->slots[index];
    seen->slot = index;
    seen->data = data_of(ring, index);
    seen->state = load_acquire(&slot->state); /* [hand-over] */
    seen->label = label_of(slot);
    return phase_of(seen->state) != SLOT_WRITING && generation_of(seen->state) &&
           ring_unchanged(ring, seen);
}

bool ring_unchanged(struct ring *ring, const struct lease *seen) {
    struct slot *slot = &ring->slots[seen->slot];
    uint64_t generation = generation_of(seen->state);
    fence_acquire(); /* [reuse] */
    return generation_of(load_relaxed(&slot->state)) == generation &&
           load_relaxed(&slot->published) == generation;
}

enum verdict ring_verdict(struct ring *ring, const struct lease *seen) {
    uint64_t verdict = load_acquire(&ring->slots[seen->slot].verdict); /* [slot verdict] */
    if (verdict >> 1 != generation_of(seen->state)) {
        return VERDICT_NONE;
    }
    return verdict & 1 ? VERDICT_BAD : VERDICT_CLEAN;
}

enum verdict ring_scan(struct ring *ring, const struct lease *seen) {
    const char *data = seen->data;
    word *reported = &ring->slots[seen->slot].reported;
    struct finding found[FINDINGS_PER_RECORD];
    size_t total = checklist_passes(ring->checks, data)
                       ? 0
                       : checklist_collect(ring->checks, data, found, 0, FINDINGS_PER_RECORD);
    uint64_t generation = generation_of(seen->state), last = load_relaxed(reported);
    CRASH_POINT("ring.scanned");
    if (!ring_unchanged(ring, seen)) {
        return VERDICT_NONE;
    }
    /* A scanner that was stopped may yet store an older generation, which is no reason to give up.
     */
    while (total && last != generation) {
        findings_halt_if_asked(ring->findings);
        CRASH_POINT("ring.reporting");
        if (atomic_compare_exchange_strong(reported, &last, generation)) {
            struct event about = {.buffer = ring->buffer_index,
                                  .writer = seen->label.writer,
                                  .position = seen->label.sequence};
            findings_append(ring->findings, ring->control, about, found, total);
            break;
        }
        if (!ring_unchanged(ring, seen)) {
            break;
        }
    }
    return total ? VERDICT_BAD : VERDICT_CLEAN;
}

void ring_store_verdict(struct ring *ring, const struct lease *seen, enum verdict verdict) {
    CRASH_POINT("ring.storing_verdict");
    store_release(&ring->slots[seen->slot].verdict, /* [slot verdict] */
                  generation_of(seen->state) << 1 | (verdict == VERDICT_BAD));
    count_up(&ring->control[SCANNED], 1);
}
