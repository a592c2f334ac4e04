#include "pages.h"

#include "sigbus.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux's numbers, which older C libraries lack. */
#define POPULATE_WRITE 23
#define COLLAPSE 25

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

static char *round_up(char *at, size_t unit) {
    return at + -(uintptr_t)at % unit;
}

static char *round_down(char *at, size_t unit) {
    return at - (uintptr_t)at % unit;
}

struct pages {
    char *start, *end;
};

/* Another peer may be writing to the pages. */
static void touch(void *argument) {
    const struct pages *pages = argument;
    for (char *page = pages->start; page < pages->end; page += page_bytes()) {
        __atomic_fetch_or(page, 0, __ATOMIC_RELAXED);
    }
}

/* Older kernels undo a whole call at any signal, so an interrupted piece is halved. */
static bool allocate_in_file(const struct backing *backing, char *start, char *end) {
    for (size_t piece = (size_t)(end - start); start < end;) {
        piece = MIN(piece, (size_t)(end - start));
        if (fallocate(backing->descriptor, 0, start - backing->base, (off_t)piece) == 0) {
            start += piece;
        } else if (errno == EINTR) {
            piece = MAX(piece / 2, page_bytes());
        } else {
            return false;
        }
    }
    return true;
}

/* A fallocate that fails frees every page of its range that has never been touched, whoever had
 * reserved it. So it is kept off the two outer pages, which other blocks may share. */
bool pages_reserve(const struct backing *backing, char *start, size_t size) {
    size_t page = page_bytes();
    struct pages all = {round_down(start, page), round_up(start + size, page)};
    bool in_file = backing->descriptor >= 0;
    if (in_file &&
        !allocate_in_file(backing, round_up(start, page), round_down(start + size, page))) {
        return false;
    }
    size = (size_t)(all.end - all.start);
    if (madvise(all.start, size, POPULATE_WRITE) == 0) {
        return true;
    }
    /* Before Linux 5.14, the advice is unknown. */
    return errno == EINVAL && survive_sigbus(in_file ? all.start : NULL, size, touch, &all);
}

void pages_prefer_huge(const struct backing *backing, char *start, size_t size, char *limit) {
    for (char *page = round_up(start, HUGE_PAGE_BYTES);
         backing->huge_pages && page < start + size && page + HUGE_PAGE_BYTES <= limit &&
         pages_reserve(backing, page, 1);
         page += HUGE_PAGE_BYTES) {
        madvise(page, HUGE_PAGE_BYTES, COLLAPSE);
    }
}

bool pages_give_back(char *start, size_t size) {
    char *end = round_down(start + size, page_bytes());
    start = round_up(start, page_bytes());
    return start >= end || madvise(start, (size_t)(end - start), MADV_REMOVE) == 0;
}
