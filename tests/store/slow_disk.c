/* Preloaded into a test's process, this makes its reads miss the page cache, and then slows, stalls
 * or fails them. test_reading_mishaps.py drives it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

volatile struct {
    int on, error, microseconds, stalling, reads, says_end;
} slow_disk;

long syscall(long number, ...) {
    long given[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) {
        given[i] = va_arg(list, long);
    }
    va_end(list);
    if (slow_disk.on && number == SYS_preadv2) {
        errno = EAGAIN;
        return slow_disk.says_end ? 0 : -1; /* the first is what Linux 5.9 and 5.10 may do */
    }
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return real(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}

/* A writer that grows its buffer reads the kernel's limits by pread too, and must go on. */
static int is_rows_file(int descriptor) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".rows");
}

/* Python itself calls pread64, which is left alone. */
ssize_t pread(int descriptor, void *to, size_t size, off_t offset) {
    if (slow_disk.on && is_rows_file(descriptor)) {
        slow_disk.reads++;
        do {
            usleep(slow_disk.microseconds);
        } while (slow_disk.stalling);
        if (slow_disk.error) {
            errno = slow_disk.error;
            return -1;
        }
    }
    return syscall(SYS_pread64, descriptor, to, size, offset);
}
