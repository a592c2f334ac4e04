#include "kernel_files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

bool read_descriptor(int descriptor, char *text, size_t size) {
    ssize_t length;
    do {
        length = pread(descriptor, text, size - 1, 0);
    } while (length < 0 && errno == EINTR);
    if (length < 0) {
        return false;
    }
    if ((size_t)length == size - 1) {
        const char *last = memrchr(text, '\n', (size_t)length);
        length = last ? last - text : 0;
    }
    text[length] = '\0';
    return true;
}

bool read_path(const char *path, char *text, size_t size) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        return false;
    }
    bool done = read_descriptor(descriptor, text, size);
    int error = errno;
    close(descriptor);
    errno = error;
    return done;
}

static bool parse_to_end_of_line(const char *at, uint64_t *value) {
    at += strspn(at, " \t");
    size_t digits = strspn(at, "0123456789");
    uint64_t number = 0;
    for (size_t i = 0; i < digits; i++) {
        number = plus(times(number, 10), (uint64_t)(*at++ - '0'));
    }
    if (strncmp(at, " kB", 3) == 0) {
        number = times(number, 1024);
        at += 3;
    }
    at += strspn(at, " \t");
    *value = number;
    return digits > 0 && digits <= 20 && (*at == '\n' || *at == '\0');
}

bool parse_number(const char *text, uint64_t *value) {
    size_t length = strcspn(text, "\n");
    if ((length == 3 && !memcmp(text, "max", 3)) || (length == 2 && !memcmp(text, "-1", 2))) {
        *value = UNLIMITED;
        return true;
    }
    return parse_to_end_of_line(text, value);
}

bool parse_keyed(const char *text, const char *key, uint64_t *value) {
    size_t length = strlen(key);
    for (const char *at = text; length && (at = strstr(at, key)); at += length) {
        /* A NUMA node's lines have "Node N " before the key. */
        bool starts = at == text || at[-1] == '\n' || at[-1] == ' ';
        const char *after = at + length + (at[length] == ':');
        if (starts && (*after == ' ' || *after == '\t')) {
            return parse_to_end_of_line(after, value);
        }
    }
    return false;
}
