/* Reserving and giving back the pages of a running arena, on either backing. */
#pragma once

#include "../shared.h"

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

struct backing {
    char *base;     /* of the arena, at a multiple of a huge page */
    int descriptor; /* of the file that holds the buffers, or -1 */
    bool huge_pages;
};

/* Gives memory to every page that the range touches, and changes no byte. False without room. */
bool pages_reserve(const struct backing *backing, char *start, size_t size);

/* Asks for each huge page that starts in the range and ends by `limit`. So it can reserve up to a
 * huge page more than the range, which spares the copying that collapsing them later would take. */
void pages_prefer_huge(const struct backing *backing, char *start, size_t size, char *limit);

/* Frees the pages that lie wholly in the range. They read as zeros afterwards. */
bool pages_give_back(char *start, size_t size);
