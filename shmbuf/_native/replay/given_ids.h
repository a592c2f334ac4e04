/* The ids that a caller hands back: which buffer they are from, and whether their rows can be read.
 *
 * A batch that mixes buffers adds its source's tag to each id. The tag has the buffer's index plus
 * 1 in its high bits. It also has bit 30, by which buffers/replay/ids.py knows an id that was cut
 * to 32 bits, as JAX does. An id without a tag belongs to whichever buffer it is given to. */
#pragma once

#include "locate.h"

#define TAG_SHIFT 52
#define TAG_LOW_BIT (INT64_C(1) << 30)
#define MOST_BUFFERS 1024

static inline int64_t id_tag(const struct storage *storage) {
    return (int64_t)(storage->buffer_index + 1) << TAG_SHIFT | TAG_LOW_BIT;
}

/* The id without its tag, or -1 if it is another buffer's. */
static inline int64_t own_id(const struct storage *storage, int64_t id) {
    int64_t source = id >> TAG_SHIFT;
    if (source <= 0 || source > MOST_BUFFERS || id - (source << TAG_SHIFT) < TAG_LOW_BIT) {
        return id;
    }
    return source == id_tag(storage) >> TAG_SHIFT ? id - id_tag(storage) : -1;
}

/* Adds the tag to each id but the -1 of padding. */
void ids_add_tag(const struct storage *storage, int64_t *ids, size_t count);

/* Adds to `total` how many of the ids name a row that is held but can never be read: it is invalid,
 * is in quarantine, or has lost its frames or its next observation. */
enum outcome ids_count_unreadable(struct storage *storage, const int64_t *ids, size_t count,
                                  size_t *total);
