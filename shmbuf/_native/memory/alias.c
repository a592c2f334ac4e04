#include "alias.h"

#include "pages.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux's number, which older C libraries lack. */
#define POPULATE_READ 22

static char *page_start(const char *at) {
    return (char *)((uintptr_t)at & -(uintptr_t)getpagesize());
}

static char *page_end(const char *at) {
    return page_start(at + getpagesize() - 1);
}

char *map_aligned_like(const char *like, size_t size, size_t slack, int protection) {
    char *room =
        mmap(NULL, size + slack, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) {
        return NULL;
    }
    size_t lead = slack ? ((uintptr_t)like - (uintptr_t)room) % HUGE_PAGE_BYTES : 0;
    alias_unmap(&(struct page_range){room, lead});
    alias_unmap(&(struct page_range){room + lead + size, slack - lead});
    return room + lead;
}

/* Maps private memory. A large range lies in its huge pages as `like` does, or the kernel could
 * neither map the arena's huge pages there nor move its own. */
static char *map_like(const char *like, size_t size, int protection) {
    return map_aligned_like(like, size, size < HUGE_PAGE_BYTES ? 0 : HUGE_PAGE_BYTES, protection);
}

char *alias_map(char *shared, size_t size, struct page_range *alias) {
    char *first = page_start(shared);
    struct page_range range = {.size = (size_t)(page_end(shared + size) - first)};
    if (!(range.start = map_like(first, range.size, PROT_NONE))) {
        return NULL;
    }
    /* An old size of 0 duplicates a shared mapping, of a file or a System V segment alike. */
    if (mremap(first, 0, range.size, MREMAP_MAYMOVE | MREMAP_FIXED, range.start) == MAP_FAILED) {
        alias_unmap(&range);
        return NULL;
    }
    madvise(range.start, range.size, MADV_DOFORK);
    drop_pages(shared, size); /* or they would count twice in this process's resident size */
    *alias = range;
    return range.start + (shared - first);
}

void alias_populate(const struct page_range *alias) {
    madvise(alias->start, alias->size, POPULATE_READ);
}

void alias_unmap(struct page_range *range) {
    int number = errno;
    if (range->size) {
        munmap(range->start, range->size);
    }
    *range = (struct page_range){0};
    errno = number;
}

bool alias_zero(const struct page_range *alias) {
    return mmap(alias->start, alias->size, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED;
}

bool private_copy_begin(struct private_copy *copy, char *start, char *end, size_t used) {
    char *target = page_start(start);
    size_t size = (size_t)(page_end(end) - target);
    char *pages = map_like(target, size, PROT_READ | PROT_WRITE);
    if (!pages) {
        return false;
    }
    *copy = (struct private_copy){{pages, size}, target};
    /* Huge pages make a copy faster, but would waste memory around a few small parts. */
    madvise(pages, size, used > size / 2 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return true;
}

void private_copy_add(const struct private_copy *copy, const char *start, size_t size) {
    memcpy(copy->pages.start + (start - copy->target), start, size);
}

bool private_copy_install(struct private_copy *copy, struct page_range *alias) {
    struct page_range kept = {copy->target, copy->pages.size};
    if (mremap(copy->pages.start, kept.size, kept.size, MREMAP_MAYMOVE | MREMAP_FIXED,
               kept.start) == MAP_FAILED) {
        alias_unmap(&copy->pages);
        return false;
    }
    char *kept_end = kept.start + kept.size, *end = alias->start + alias->size;
    alias_unmap(&(struct page_range){alias->start, (size_t)(kept.start - alias->start)});
    alias_unmap(&(struct page_range){kept_end, (size_t)(end - kept_end)});
    *alias = kept;
    copy->pages = (struct page_range){0};
    return true;
}

void drop_pages(char *start, size_t size) {
    char *first = page_end(start), *end = page_start(start + size);
    if (first < end) {
        madvise(first, (size_t)(end - first), MADV_DONTNEED);
    }
}
