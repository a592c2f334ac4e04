/* An alias: a second mapping of part of the arena, at addresses of its own.
 *
 * Its pages can be exchanged for private ones. Pointers into it then stay valid and keep their
 * values, and the arena's own mapping is untouched. */
#pragma once

#include "../shared.h"

/* Whole pages of this process's address space. */
struct page_range {
    char *start;
    size_t size;
};

/* Maps private memory. If `slack` is the size of a huge page and not 0, the result lies as far into
 * a huge page as `like` does. Returns NULL with errno set. */
char *map_aligned_like(const char *like, size_t size, size_t slack, int protection);

/* Maps the pages that hold `size` bytes at `shared` once more. Returns the new address of those
 * bytes, or NULL with errno set. */
char *alias_map(char *shared, size_t size, struct page_range *alias);

/* Maps all its pages now, which costs less than a fault for each. */
void alias_populate(const struct page_range *alias);

void alias_unmap(struct page_range *range);

/* Replaces an alias's pages by private zeros. */
bool alias_zero(const struct page_range *alias);

/* Private memory that is to replace the part of an alias from `target` on. */
struct private_copy {
    struct page_range pages;
    char *target;
};

/* Makes room for the bytes from `start` to `end`, of which `used` are to be added. */
bool private_copy_begin(struct private_copy *copy, char *start, char *end, size_t used);
void private_copy_add(const struct private_copy *copy, const char *start, size_t size);

/* Puts the copy in place in one step, so other threads can go on reading, and unmaps the rest of
 * the alias. If that fails, the alias is as it was. The copy is used up either way. */
bool private_copy_install(struct private_copy *copy, struct page_range *alias);

/* Unmaps the contents of the pages that lie wholly in the range. Private ones are freed, and shared
 * ones come back when they are next touched. */
void drop_pages(char *start, size_t size);
