/* Writing rows to a lane. */
#pragma once

#include "pack.h"

struct addition {
    size_t count; /* a multiple of the envs */
    const struct source *sources;
    const uint8_t *valid;    /* or NULL */
    const float *priorities; /* or NULL */
};

/* The private state of a lane's writer. One thread uses it at a time. */
struct appender {
    size_t lane, piece_rows;
    struct packing packing;
    uint64_t position; /* where the last piece ended, and its cell, which spares a division */
    size_t cell;
    bool cut;        /* the next step does not follow from the last */
    uint8_t *flags;  /* of the piece being written */
    char *last_next; /* store-once: what each env's next observation was said to be */
};

bool appender_init(struct appender *appender, const struct store *store, size_t lane);
void appender_free(struct appender *appender);

enum outcome append_rows(struct store *store, struct appender *appender,
                         const struct addition *addition);
