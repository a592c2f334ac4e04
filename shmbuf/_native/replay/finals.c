#include "finals.h"

uint64_t finals_floor(const struct store *store, size_t lane, struct span held, size_t count) {
    uint64_t oldest = 0, next = load_relaxed(&store->lanes[lane].next_final);
    for (size_t i = 0; i < count; i++) {
        size_t final = lane * store->final_capacity +
                       (next % store->final_capacity + i) % store->final_capacity;
        uint64_t owner = load_relaxed(&store->final_owners[final]);
        if (owner < held.oldest || owner >= held.end) {
            continue;
        }
        /* A dead writer may have named an owner that it never committed. */
        struct row row = locate(store, lane, owner);
        if (has_final(flags_at(store, row.cell)) && final_index(store, row) == final) {
            oldest = MAX(oldest, (owner / store->envs + 1) * store->envs);
        }
    }
    return oldest;
}

char *final_take(struct store *store, struct grower *grower, struct row row) {
    size_t slot, final;
    uint64_t offset;
    if (is_elastic(store)) {
        struct log_place place;
        if (!log_open(store, grower, row, store->final_bytes, &place)) {
            return NULL;
        }
        offset = log_append(store, &place, store->final_bytes);
        store_relaxed(&store->final_offsets[row.cell], offset);
    } else if (is_pooled(store)) {
        if (!pool_take(&store->final_pool, &grower->taker, (struct owner){row.lane, row.position},
                       &slot)) {
            return NULL;
        }
        __atomic_store_n(&store->final_slots[row.cell], (uint32_t)slot, __ATOMIC_RELAXED);
        offset = slot * store->final_bytes;
    } else {
        word *next = &store->lanes[row.lane].next_final;
        slot = load_relaxed(next) % store->final_capacity;
        final = row.lane * store->final_capacity + slot;
        store_relaxed(&store->final_owners[final], row.position);
        __atomic_store_n(&store->final_slots[row.cell], (uint32_t)slot, __ATOMIC_RELAXED);
        store_relaxed(next, (slot + 1) % store->final_capacity);
        offset = final * store->final_bytes;
    }
    CRASH_POINT("append.final_owned");
    fence_for_large_values(store);
    return store->finals + offset;
}
