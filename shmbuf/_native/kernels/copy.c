#include "copy.h"

void copy_strided(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                  size_t size, size_t count) {
    COPY_BY_SIZE(from + (ptrdiff_t)i * from_stride)
}

void copy_gathered(char *to, ptrdiff_t to_stride, const char *const *rows, size_t offset,
                   size_t size, size_t count) {
    COPY_BY_SIZE(rows[i] + offset)
}
