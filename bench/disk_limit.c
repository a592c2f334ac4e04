/* The limit of sampling from disk: it tells the kernel of every window, and then reads each,
 * checksums it and copies it out. It is given the checksum that shmbuf uses. */
#define _GNU_SOURCE
#include "../shmbuf/_native/kernels/crc32.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* Copies the first `kept` bytes of each window and, with `both_ends`, its last `kept` too. Returns
 * the sum of the checksums, or -1 after a short read. */
int64_t read_windows(int file, const int64_t *offsets, size_t count, size_t size, size_t kept,
                     bool both_ends, char *scratch, char *out, crc32_function *crc32) {
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        posix_fadvise(file, offsets[i], (off_t)size, POSIX_FADV_WILLNEED);
    }
    for (size_t i = 0; i < count; i++) {
        if (pread(file, scratch, size, offsets[i]) != (ssize_t)size) {
            return -1;
        }
        sum += crc32(0, scratch, size);
        out = mempcpy(out, scratch, kept);
        out = both_ends ? mempcpy(out, scratch + size - kept, kept) : out;
    }
    return sum;
}
