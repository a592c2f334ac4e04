/* Writing rows to a lane. */
#pragma once

#include "../kernels/pack.h"
#include "blocks.h"
#include "elastic.h"
#include "encoder.h"

/* A row's "link" is a byte that says how the row follows from its env's previous row. Restored and
 * exported rows bring their links, and an ordinary add works them out. A link has ROW_CUT,
 * ROW_STARTS and ROW_JUMPS, and may have the bits below. */
#define LINK_CHECKED 16 /* skip the continuity check: the flags already have its result */
#define LINK_NO_NEXT 32 /* the env's previous row has no next observation, so it gets no final */
#define LINK_EXACT 128  /* the previous row's flags do not cut this row; its link or a jump may */

struct addition {
    size_t count; /* a multiple of the envs */
    const struct source *sources;
    const struct casting *castings; /* or NULL; only for columns that are only packed */
    const uint8_t *valid;           /* or NULL */
    /* Or NULL; with links, a negative one means that none was given. */
    const float *priorities;
    const uint8_t *links; /* or NULL: flags that say how each row follows from its env's last */
    uint64_t author;      /* differs between handles that may be stepping different envs */
};

/* Where a row has its cell and, with a store, its bytes. */
struct places {
    struct row_place indexed, cached;
};

/* The private state of a lane's writer. One thread uses it at a time. */
struct appender {
    struct grower grower;
    size_t piece_rows;
    struct packing packing;
    struct places next;  /* where the last piece ended */
    bool cut;            /* the next step does not follow from the last */
    bool failed;         /* this or an earlier writer may have taken a block and not used it */
    uint8_t *flags;      /* of the piece being written */
    uint8_t *last_flags; /* of the last step, whose cells may be another lane's by now */
    uint64_t author;     /* of the last step */
    struct comparison comparison;
    uint8_t *last_breaks; /* stored once: which of the last step's rows turn out to need a final */
    /* With compression: the piece's references by column, and sources that have those in place of
     * the values. */
    struct encoder encoder;
    uint64_t *references;
    struct source *sources;
};

/* Whether an add only copies that column into the rows, and never compares, compresses or tests
 * it. */
bool is_only_packed(const struct storage *storage, size_t column);

/* `limits` may be NULL, unless the buffer can grow. */
bool appender_init(struct appender *appender, struct storage *storage, size_t lane, uint64_t ticket,
                   struct limit_reader *limits);
void appender_free(struct appender *appender);

/* Goes on from row `*added`, and counts there the rows that it commits. NO_ROOM if the log cannot
 * grow. After DISK_BEHIND or DISK_FAILED, call it again once the flusher has moved. */
enum outcome append_rows(struct storage *storage, struct appender *appender,
                         const struct addition *addition, size_t *added);

/* Marks a break in time after the last step. Stored once, its rows keep their next observations, in
 * the envs that are true in `with_next`, or in all if that is NULL. After NO_ROOM or DISK_BEHIND
 * they stay pending, and the next add tries again. */
enum outcome append_break(struct storage *storage, struct appender *appender,
                          const uint8_t *with_next);
