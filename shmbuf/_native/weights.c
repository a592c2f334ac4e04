#include "weights.h"

#include "futex.h"
#include "kernels/stream.h"

#define VERSION_LIMIT (UINT64_C(1) << 53) /* beyond any run, so a larger one means damage */
#define PIN_COUNT_BITS 20
#define PIN_COUNT_MASK ((UINT64_C(1) << PIN_COUNT_BITS) - 1)

/* A pin lasts for twice the longest time that its reader has gone without renewing it, within these
 * bounds. So it suits a reader on a crowded machine, and a save to a slow disk. */
#define LEAST_PATIENCE_NS UINT64_C(200000000)
#define MOST_PATIENCE_NS UINT64_C(4000000000)
#define BYTES_PER_RENEWAL ((size_t)1 << 20)

static char *copy_at(const struct weights *weights, size_t copy) {
    return weights->copies + copy * weights->copy_bytes;
}

static bool is_guarded(const struct weights *weights) {
    return atomic_load(&weights->findings->words[GUARD_MODE]) != GUARD_OFF; /* [guarded] */
}

static bool has_bad_value(const struct weights *weights, size_t copy, struct finding *finding) {
    const char *record = copy_at(weights, copy);
    return !checklist_passes(weights->checks, record) &&
           checklist_collect(weights->checks, record, finding, 0, 1);
}

/* Adds to the copy's count of pins, unless it has another version by now. Returns the new count. */
static uint64_t count_pins(const struct weights *weights, const struct pin *pin, int change) {
    word *pins = &weights->states[pin->copy].pins;
    uint64_t old = load_relaxed(pins), none = version_of_stamp(pin->stamp) << PIN_COUNT_BITS, new;
    do {
        new = old + (uint64_t)change;
        if (old - none > PIN_COUNT_MASK || new - none > PIN_COUNT_MASK) {
            return PIN_COUNT_MASK;
        }
    } while (!atomic_compare_exchange_weak(pins, &old, new));
    return new - none;
}

/* The time until the copy's pins expire. A damaged word, or another clock's, gives 0. */
static uint64_t time_left(struct copy_state *state, uint64_t now) {
    uint64_t left = load_relaxed(&state->expires_ns) - now;
    return left <= 2 * MOST_PATIENCE_NS ? left : 0;
}

bool pin_renew(const struct weights *weights, struct pin *pin) {
    struct copy_state *state = &weights->states[pin->copy];
    uint64_t now = coarse_clock_ns(), gap = pin->renewed_ns ? now - pin->renewed_ns : 0;
    pin->patience_ns =
        MIN(MAX(MAX(pin->patience_ns, LEAST_PATIENCE_NS), 2 * gap), MOST_PATIENCE_NS);
    pin->renewed_ns = now;
    fence_acquire(); /* [restamp] */
    if (!pin->stamp || load_relaxed(&state->stamp) != pin->stamp) {
        return false;
    }
    if (time_left(state, now) < pin->patience_ns) {
        store_relaxed(&state->expires_ns, now + pin->patience_ns);
    }
    return true;
}

void pin_release(const struct weights *weights, struct pin *pin) {
    CRASH_POINT("pin.releasing");
    /* A publisher can only be waiting for a spare copy. */
    if (pin->stamp && count_pins(weights, pin, -1) == 0 &&
        load_relaxed(&weights->control[WRITTEN]) != version_of_stamp(pin->stamp)) {
        signal_notify(&weights->control[ROOM_SIGNAL]);
    }
    pin->stamp = 0;
}

static bool find_newest(const struct weights *weights, struct pin *pin) {
    uint64_t version, missed = 0;
    while ((version = atomic_load(&weights->control[WRITTEN])) != missed) { /* [newest] */
        CRASH_POINT("pin.looking");
        for (size_t copy = 0; version && copy < WEIGHTS_COPIES; copy++) {
            uint64_t stamp = load_acquire(&weights->states[copy].stamp); /* [taken] */
            if (version_of_stamp(stamp) == version) {
                pin->copy = copy;
                pin->stamp = stamp;
                return true;
            }
        }
        missed = version;
    }
    return false;
}

bool pin_newest(const struct weights *weights, struct pin *pin) {
    pin_release(weights, pin);
    if (!find_newest(weights, pin)) {
        return false;
    }
    CRASH_POINT("pin.found");
    pin->since = pin->since ? pin->since : version_of_stamp(pin->stamp);
    if (pin_renew(weights, pin)) {
        word *since = &weights->states[pin->copy].since;
        uint64_t old = load_relaxed(since);
        while (pin->since < old && !atomic_compare_exchange_weak(since, &old, pin->since)) {
        }
    }
    count_pins(weights, pin, 1);
    CRASH_POINT("pin.counted");
    return true;
}

typedef bool array_action(const struct array_copy *, const char *, size_t, size_t);

/* Runs `action` on all of the pinned copy, in pieces. OVERTAKEN if a publisher took that copy, and
 * NEEDS_CONVERSION if `action` returned false for any piece. */
static enum outcome read_pieces(const struct weights *weights, struct pin *pin,
                                struct transfer *transfer, array_action *action) {
    const char *record = copy_at(weights, pin->copy);
    enum outcome outcome = DONE;
    size_t unrenewed = 0;
    for (size_t index = 0; index < transfer->count; index++) {
        const struct array_copy *array = &transfer->arrays[index];
        for (size_t first = 0, count; first < array->elements; first += count) {
            count = MIN(array->elements - first, BYTES_PER_RENEWAL / array->field_width);
            if (!action(array, record, first, count)) {
                transfer->misfit = index;
                outcome = NEEDS_CONVERSION;
            }
            CRASH_POINT("pin.read_piece");
            if ((unrenewed += count * array->field_width) >= BYTES_PER_RENEWAL) {
                if (!pin_renew(weights, pin)) {
                    return OVERTAKEN;
                }
                unrenewed = 0;
            }
        }
    }
    return pin_renew(weights, pin) ? outcome : OVERTAKEN;
}

/* Finds what would make the read fail, while the caller's arrays are still untouched. */
static enum outcome check_before_reading(const struct weights *weights, struct pin *pin,
                                         struct transfer *transfer, bool guarded) {
    if (guarded && !(pin->stamp & 1) && has_bad_value(weights, pin->copy, &transfer->finding)) {
        return pin_renew(weights, pin) ? ALL_BAD : OVERTAKEN;
    }
    return read_pieces(weights, pin, transfer, array_can_load);
}

/* Only the first version that it copies needs a scan. See `cost_of_taking` for the later ones. */
enum outcome weights_read(const struct weights *weights, struct transfer *transfer) {
    const bool guarded = is_guarded(weights);
    bool touched = false;
    struct pin pin = {0};
    enum outcome outcome;
    do {
        if (!pin_newest(weights, &pin)) {
            return CORRUPT;
        }
        outcome = touched ? DONE : check_before_reading(weights, &pin, transfer, guarded);
        if (outcome == DONE) {
            CRASH_POINT("pin.checked");
            touched = true;
            outcome = read_pieces(weights, &pin, transfer, array_load);
        }
    } while (outcome == OVERTAKEN);
    transfer->version = touched || outcome == ALL_BAD ? version_of_stamp(pin.stamp) : 0;
    pin_release(weights, &pin);
    count_up(&weights->control[DELIVERED], outcome == DONE);
    return outcome;
}

/* What it costs to overwrite a copy. A lower `rank` is cheaper, and then a lower `order`. */
struct cost {
    enum { ABANDONED, UNPINNED, EXPIRED, PINNED, NEEDED } rank;
    uint64_t order[2];
};

/* `fallback` is a version that must stay, besides the newest. Under a guard, that is the one before
 * a newest version that nobody checked. A reader that lost it would have only the unchecked version
 * to finish with. Any later version is checked, since its publisher has seen the guard too. */
static struct cost cost_of_taking(struct copy_state *state, uint64_t newest, uint64_t fallback) {
    uint64_t version = version_of_stamp(load_relaxed(&state->stamp));
    if (version > newest) { /* its publisher died, and no two copies may get the same stamp */
        return (struct cost){.rank = ABANDONED};
    }
    if (version && (version == newest || version == fallback)) {
        return (struct cost){NEEDED, {version}};
    }
    if (!version || !(load_relaxed(&state->pins) & PIN_COUNT_MASK)) {
        return (struct cost){UNPINNED, {version}};
    }
    if (!time_left(state, coarse_clock_ns())) {
        return (struct cost){EXPIRED, {version}};
    }
    return (struct cost){PINNED, {~load_relaxed(&state->since), ~version}};
}

static bool is_cheaper(struct cost one, struct cost other) {
    size_t differing = one.order[0] == other.order[0];
    return one.rank == other.rank ? one.order[differing] < other.order[differing]
                                  : one.rank < other.rank;
}

static size_t choose_copy(const struct weights *weights, uint64_t newest, bool guarded,
                          bool *is_pinned) {
    uint64_t fallback = 0;
    for (size_t copy = 0; guarded && newest && copy < WEIGHTS_COPIES; copy++) {
        if (load_relaxed(&weights->states[copy].stamp) == newest << 1) {
            fallback = newest - 1;
        }
    }
    size_t best = 0;
    struct cost least = cost_of_taking(&weights->states[0], newest, fallback);
    for (size_t copy = 1; copy < WEIGHTS_COPIES; copy++) {
        struct cost cost = cost_of_taking(&weights->states[copy], newest, fallback);
        if (is_cheaper(cost, least)) {
            best = copy;
            least = cost;
        }
    }
    *is_pinned = least.rank == PINNED;
    return best;
}

void weights_commit(const struct weights *weights, size_t copy, uint64_t version, bool checked) {
    struct copy_state *state = &weights->states[copy];
    store_relaxed(&state->pins, version << PIN_COUNT_BITS);
    store_relaxed(&state->since, version);
    store_relaxed(&state->expires_ns, 0);
    store_release(&state->stamp, version << 1 | checked); /* [taken] */
    CRASH_POINT("publish.stamped");
    atomic_store(&weights->control[WRITTEN], version); /* [newest] */
    CRASH_POINT("publish.committed");
    signal_notify(&weights->control[DATA_SIGNAL]);
}

static enum outcome write_version(const struct weights *weights, struct transfer *transfer) {
    uint64_t newest = atomic_load(&weights->control[WRITTEN]); /* [newest] */
    if (newest >= VERSION_LIMIT) {
        return CORRUPT;
    }
    bool guarded = is_guarded(weights), is_pinned;
    size_t copy = choose_copy(weights, newest, guarded, &is_pinned);
    CRASH_POINT("publish.chosen");
    store_release(&weights->states[copy].stamp, 0); /* [taken] */
    fence_release();                                /* [restamp] */
    fence_streaming();
    CRASH_POINT("publish.taken");
    for (size_t index = 0; index < transfer->count; index++) {
        if (!array_store(&transfer->arrays[index], copy_at(weights, copy))) {
            transfer->misfit = index;
            return NEEDS_CONVERSION;
        }
        CRASH_POINT("publish.stored_field");
    }
    fence_streaming();
    if (guarded && has_bad_value(weights, copy, &transfer->finding)) {
        count_up(&weights->control[FINDINGS], 1);
        return ALL_BAD;
    }
    weights_commit(weights, copy, transfer->version = newest + 1, guarded);
    return DONE;
}

static bool take_turn(const struct weights *weights) {
    word *turn = &weights->control[HOLDER];
    uint64_t holder = load_relaxed(turn);
    /* A peer's threads take turns in Python, so its own ticket here can only be damage. */
    if (holder && holder != weights->ticket && holder < TICKET_LIMIT &&
        byte_is_locked(weights->probe_descriptor, holder)) {
        return false;
    }
    return atomic_compare_exchange_strong(turn, &holder, weights->ticket); /* [turn] */
}

enum outcome weights_publish(const struct weights *weights, struct transfer *transfer,
                             bool spare_readers) {
    bool is_pinned;
    choose_copy(weights, load_relaxed(&weights->control[WRITTEN]), false, &is_pinned);
    if (is_pinned && spare_readers) {
        return UNFINISHED;
    }
    if (!take_turn(weights)) {
        return STARVED;
    }
    CRASH_POINT("publish.has_turn");
    enum outcome outcome = write_version(weights, transfer);
    store_release(&weights->control[HOLDER], 0); /* [turn] */
    signal_notify(&weights->control[ROOM_SIGNAL]);
    return outcome;
}
