/* Private bytes that grow at their end. A failure is remembered, so one check covers many calls. */
#pragma once

#include "group.h"

struct growing {
    char *bytes;
    size_t size, room;
    bool failed;
};

/* Returns the place of that many more bytes, or NULL. Earlier ones may have moved. */
char *growing_extend(struct growing *growing, size_t size);

/* The same, with zeros after them up to a multiple of 8. */
char *growing_extend_padded(struct growing *growing, size_t size);

/* Appends a copy of the bytes, padded likewise. */
void growing_append(struct growing *growing, const void *bytes, size_t size);

static inline void growing_clear(struct growing *growing) {
    growing->size = 0;
    growing->failed = false;
}
