/* The tables that map a lane's nth block to that block's place in the pool.
 *
 * Each lane has a directory, which is a circular array. If that takes little memory, it has an
 * entry for every block of the pool, since one lane may come to hold them all. With many lanes most
 * of those entries would be unused. The lanes then share pages of entries instead, and a directory
 * lists only its lane's pages.
 *
 * A lane takes a page by writing its name there in one swap. The page is free again once the lane's
 * floor has passed all its rows. By then its writer has gone on to a later page, so a stopped
 * writer can harm nobody, and no lock is needed. A lane has at most two pages that are partly
 * empty, so with two spare ones for each lane there is always one to take. tests/model/tables.pml
 * checks this. */
#pragma once

#include "lane.h"

/* A pool's first units are open: their headers have memory, and so have enough pages of the tables
 * to list them. A pool opens more as it grows, and never closes any. The headers of the others must
 * not be touched. */
struct open_units {
    word *count; /* 0 until the pool has grown */
    size_t least, most;
};

static inline size_t open_count(const struct open_units *open) {
    return MIN(MAX(load_relaxed(open->count), open->least), open->most);
}

struct tables {
    word *owners;          /* per page: the position after its last row, above a lane */
    uint32_t *directories; /* per lane: its blocks, or the first entry of each of its pages */
    uint32_t *entries;
    size_t page_bits, page_mask; /* 0 without pages */
    size_t directory_bits, directory_mask;
    size_t page_count, last_entry;
    size_t lane_count, bytes;
    bool of_cache; /* so its pages go by the cache's floors */
};

/* Call these in turn. The second needs memory of `bytes`. */
void tables_set_size(struct tables *tables, size_t lane_count, size_t blocks, size_t lane_blocks,
                     size_t page_bits);
void tables_open(struct tables *tables, char *memory);

static inline uint32_t *directory_entry(const struct tables *tables, size_t lane, uint64_t number) {
    return &tables->directories[lane << tables->directory_bits |
                                (number >> tables->page_bits & tables->directory_mask)];
}

/* Where the lane has no such block, this is some other block's entry. */
static inline uint32_t *table_entry(const struct tables *tables, size_t lane, uint64_t number) {
    if (__builtin_expect(!tables->page_bits, 1)) {
        return &tables->directories[lane << tables->directory_bits |
                                    (number & tables->directory_mask)];
    }
    size_t first = __atomic_load_n(directory_entry(tables, lane, number), __ATOMIC_RELAXED);
    return &tables->entries[MIN(first + (number & tables->page_mask), tables->last_entry)];
}

/* How many pages that many blocks can need. */
static inline size_t tables_pages_for(const struct tables *tables, size_t blocks) {
    return tables->page_bits ? (blocks >> tables->page_bits) + 2 * tables->lane_count : 0;
}

/* For a lane's writer, which has vacated `block` to be its block of that number. Makes sure that
 * the lane has a page for the entry. False if the tables are damaged. */
bool tables_make_room(const struct tables *tables, const struct open_units *open,
                      struct lane *lanes, size_t lane, uint64_t number, size_t block_rows,
                      size_t block);
