#include "pages.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux's numbers, which older C libraries lack. */
#define POPULATE_WRITE 23
#define COLLAPSE 25
#define MOST_PIECES 256

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

static char *round_up(char *at, size_t unit) {
    return at + -(uintptr_t)at % unit;
}

static char *round_down(char *at, size_t unit) {
    return at - (uintptr_t)at % unit;
}

/* Another peer may be writing to the page. */
static void touch(char *page) {
    __atomic_fetch_or(page, 0, __ATOMIC_RELAXED);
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

bool pages_reserve(const struct backing *backing, char *start, size_t size) {
    char *end = round_up(start + size, page_bytes());
    start = round_down(start, page_bytes());
    if (backing->descriptor >= 0 && !allocate_in_file(backing, start, end)) {
        return false;
    }
    /* For a file this only spares the writer a fault for each page. */
    if (madvise(start, (size_t)(end - start), POPULATE_WRITE) == 0 || backing->descriptor >= 0) {
        return true;
    }
    if (errno != EINVAL) {
        return false;
    }
    for (; start < end; start += page_bytes()) { /* before Linux 5.14 */
        touch(start);
    }
    return true;
}

void pages_prefer_huge(const struct backing *backing, char *start, size_t size, char *limit) {
    for (char *page = round_up(start, HUGE_PAGE_BYTES);
         backing->huge_pages && page < start + size && page + HUGE_PAGE_BYTES <= limit &&
         pages_reserve(backing, page, 1);
         page += HUGE_PAGE_BYTES) {
        madvise(page, HUGE_PAGE_BYTES, COLLAPSE);
    }
}

/* The kernel unmaps a whole range before it frees any page of it. In pieces, the first memory is
 * free at once, which matters while the job is racing to its limit. */
bool pages_give_back(char *start, size_t size) {
    char *end = round_down(start + size, page_bytes());
    size_t piece = MAX(size / MOST_PIECES, 1);
    for (char *at = round_up(start, page_bytes()), *next; at < end; at = next) {
        next = at + MIN(round_up(at + piece, HUGE_PAGE_BYTES) - at, end - at);
        if (madvise(at, (size_t)(next - at), MADV_REMOVE) != 0) {
            return false;
        }
    }
    return true;
}
