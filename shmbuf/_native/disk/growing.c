#include "growing.h"

#include <stdlib.h>

#define MOST_SPARE_BYTES ((size_t)128 << 10)

char *growing_extend(struct growing *growing, size_t size) {
    if (size > growing->room - growing->size || !growing->bytes) {
        size_t room = growing->size + size + MIN(growing->size, MOST_SPARE_BYTES) + CACHE_LINE;
        char *bytes = realloc(growing->bytes, room);
        if (!bytes) {
            growing->failed = true;
            return NULL;
        }
        growing->bytes = bytes;
        growing->room = room;
    }
    growing->size += size;
    return growing->bytes + growing->size - size;
}

char *growing_extend_padded(struct growing *growing, size_t size) {
    char *to = growing_extend(growing, group_padded(size));
    if (to) {
        memset(to + size, 0, group_padded(size) - size);
    }
    return to;
}

void growing_append(struct growing *growing, const void *bytes, size_t size) {
    char *to = growing_extend_padded(growing, size);
    if (to && size) {
        memcpy(to, bytes, size);
    }
}
