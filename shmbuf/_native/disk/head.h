/* A log's head: the file that says how much of the log is durable. format/store.py reads it.
 *
 * The lanes' tails follow these structures and their checksum. A tail is the step after the last
 * one that is in a segment: its flags, any first priorities, and each field's plain values. */
#pragma once

#include "../replay/locate.h"
#include "log_files.h"

#define STORE_ID_BYTES 16
#define ROWS_WERE_EVICTED (-1) /* in place of an error number */

struct lane_head {
    uint64_t floor, written, end; /* the rows from `written` to `end` are its tail */
    uint64_t invalid_ever;
    uint64_t first_segment, last_segment; /* that have its rows from `floor` to `written` */
};

struct head {
    char magic[8], store_id[STORE_ID_BYTES];
    uint32_t buffer_index, lane_count;
    struct log_place place;
    uint64_t sampled, late_updates, top_leaf;
    uint64_t tails_checksum;
    struct lane_head lanes[];
};

static inline size_t head_size(size_t lane_count) {
    return sizeof(struct head) + lane_count * sizeof(struct lane_head);
}

/* NULL without memory. */
struct head *head_new(const struct storage *storage, const char *store_id);

/* Replaces the file durably, and gives a descriptor of the new one. The tails are read from memory.
 * Returns an error number. If a tail has aged out, the file stays as it was, unless the caller
 * `insists`. That lane then has no rows in the new head. */
int head_write(struct head *head, const struct storage *storage, bool insists, int folder,
               int *descriptor);
