#include "manifest.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define JSON_OFFSET 16

int manifest_check(const char *log_directory, const struct manifest_opening *opening) {
    char path[PATH_MAX], found[sizeof opening->bytes] = {0};
    if (snprintf(path, sizeof path, "%s/../manifest", log_directory) >= PATH_MAX) {
        return ENAMETOOLONG;
    }
    int file = TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
    if (file < 0) {
        return errno == ENOENT ? STORE_HAS_MOVED_ON : errno;
    }
    int error = TEMP_FAILURE_RETRY(pread(file, found, opening->size, JSON_OFFSET)) < 0 ? errno : 0;
    close(file);
    return error ? error : memcmp(found, opening->bytes, opening->size) ? STORE_HAS_MOVED_ON : 0;
}
