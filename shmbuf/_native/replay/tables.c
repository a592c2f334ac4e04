#include "tables.h"

/* Retry limit. Only other writers cause retries, so reaching it means that the tables are
 * corrupt. */
#define MOST_SEARCHES 1000

/* As `tables_bytes` in format/geometry.py. */
void tables_set_size(struct tables *tables, size_t lane_count, size_t blocks, size_t lane_blocks,
                     size_t page_bits) {
    size_t bits = lane_blocks > 1 ? 64 - (size_t)__builtin_clzll(lane_blocks - 1) : 0;
    tables->lane_count = lane_count;
    tables->page_bits = page_bits;
    tables->page_mask = ((size_t)1 << tables->page_bits) - 1;
    tables->directory_bits = page_bits ? bits - MIN(bits, page_bits) + 1 : bits;
    tables->directory_mask = ((size_t)1 << tables->directory_bits) - 1;
    tables->page_count = tables_pages_for(tables, blocks);
    size_t entries = tables->page_count << tables->page_bits;
    tables->last_entry = entries - 1;
    tables->bytes = tables->page_count * sizeof(word) +
                    ((lane_count << tables->directory_bits) + entries) * sizeof(uint32_t);
}

void tables_open(struct tables *tables, char *memory) {
    tables->owners = (word *)memory;
    tables->directories = (uint32_t *)(tables->owners + tables->page_count);
    tables->entries = tables->directories + (tables->lane_count << tables->directory_bits);
}

/* A floor can be beyond the lane's end for a time, and then come back to it. */
static bool is_free(const struct tables *tables, struct lane *lanes, uint64_t name) {
    size_t lane = name & ((1 << OWNER_LANE_BITS) - 1);
    uint64_t end = name >> OWNER_LANE_BITS;
    return lane >= tables->lane_count ||
           (load_acquire(&lanes[lane].committed.position) >= end && /* [commit] */
            (tables->of_cache ? lane_oldest_cached : lane_oldest_intact)(&lanes[lane]) >= end);
}

static bool take_page(const struct tables *tables, const struct open_units *open,
                      struct lane *lanes, uint64_t name, size_t first, size_t *page) {
    for (*page = 0; *page < tables->page_count; ++*page) {
        if (load_relaxed(&tables->owners[*page]) == name) {
            return true; /* the lane's last writer died before it had entered it */
        }
    }
    for (size_t tried = 0; tried < MOST_SEARCHES * tables->page_count; tried++) {
        *page = (first + tried) % tables_pages_for(tables, open_count(open));
        word *owner = &tables->owners[*page];
        uint64_t seen = load_relaxed(owner);
        if (is_free(tables, lanes, seen) &&
            atomic_compare_exchange_strong_explicit(owner, &seen, name, memory_order_relaxed,
                                                    memory_order_relaxed)) {
            return true;
        }
    }
    return false;
}

/* A new page is filled with the new block, so a late reader never finds one from long ago, which
 * may have no memory. */
bool tables_make_room(const struct tables *tables, const struct open_units *open,
                      struct lane *lanes, size_t lane, uint64_t number, size_t block_rows,
                      size_t block) {
    uint64_t name = ((number | tables->page_mask) + 1) * block_rows << OWNER_LANE_BITS | lane;
    uint32_t *listed = directory_entry(tables, lane, number);
    size_t page = __atomic_load_n(listed, __ATOMIC_RELAXED) >> tables->page_bits;
    if (!tables->page_bits ||
        (page < tables->page_count && load_relaxed(&tables->owners[page]) == name)) {
        return true;
    }
    if (!take_page(tables, open, lanes, name, block, &page)) {
        return false;
    }
    CRASH_POINT("block.page_taken");
    fence_release(); /* [claim] */
    size_t first = page << tables->page_bits;
    for (size_t entry = first; entry <= first + tables->page_mask; entry++) {
        __atomic_store_n(&tables->entries[entry], (uint32_t)block, __ATOMIC_RELAXED);
    }
    __atomic_store_n(listed, (uint32_t)first, __ATOMIC_RELEASE); /* [table] */
    CRASH_POINT("block.page_listed");
    return true;
}
