/* Reads and parses the small files of /proc and /sys, without allocating. */
#pragma once

#include "../shared.h"

/* cgroup v1 and gVisor spell "no limit" as numbers just under 2**63. */
#define UNLIMITED (UINT64_C(1) << 62)

/* Both end `text` with a NUL, cut a longer file at a line's end, and set errno if they fail. */
bool read_descriptor(int descriptor, char *text, size_t size);
bool read_path(const char *path, char *text, size_t size);

/* Parses a file of one number, with "max" and its like as UNLIMITED. */
bool parse_number(const char *text, uint64_t *value);

/* Parses the line of `key` in a file such as memory.stat or meminfo, with kB as bytes. */
bool parse_keyed(const char *text, const char *key, uint64_t *value);

/* Sums stop at UNLIMITED and differences at 0, so that no garbled figure wraps around. */
static inline uint64_t plus(uint64_t a, uint64_t b) {
    return MIN(MIN(a, UNLIMITED) + MIN(b, UNLIMITED), UNLIMITED);
}

static inline uint64_t minus(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline uint64_t times(uint64_t a, uint64_t b) {
    return b && a > UNLIMITED / b ? UNLIMITED : a * b;
}
