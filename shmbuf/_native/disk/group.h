/* The bytes of a group, which is the unit that is read from a segment's N.rows and checked.
 *
 * A group has consecutive steps of one env or, where those are few, the same steps of consecutive
 * envs. Each of these parts is padded with zeros to a multiple of 8 bytes:
 *
 * - its head;
 * - its rows as they were added, env after env;
 * - stored once: a u16 count of finals and the u16 number of each one's row, and then each final;
 * - with compression: the entries of its values and of new keys, as the log in memory has them;
 *   then the locations of the earlier groups that have its other keys, and a u64 count of those.
 *
 * References and the distances to keys count in the file, which thus takes the place of the log. A
 * key is always in the same segment. */
#pragma once

#include "../kernels/crc32.h"

#include <string.h>

#define GROUP_ALIGNMENT 8

struct group_head {
    uint32_t checksum; /* of its place, and then of all its other bytes */
    uint32_t words;    /* its size, in units of 8 bytes */
    uint32_t position; /* the low bits of its first row's */
    uint16_t steps, envs;
};

/* Where bytes belong. Checksums cover it, so the same bytes pass nowhere else. */
struct disk_place {
    uint32_t salt; /* of the store and the buffer */
    uint32_t lane;
    uint64_t segment, offset;
};

/* Of bytes that begin with room for their checksum. */
static inline uint32_t checksum_at(struct disk_place place, const char *bytes, size_t size) {
    return crc32_of(crc32_of(0, &place, sizeof place), bytes + sizeof(uint32_t),
                    size - sizeof(uint32_t));
}

static inline size_t group_padded(size_t size) {
    return (size + GROUP_ALIGNMENT - 1) / GROUP_ALIGNMENT * GROUP_ALIGNMENT;
}

/* The size of the group that begins at `bytes`, or 0 unless it lies whole and sound in `room`. */
static inline size_t group_checked_size(struct disk_place place, const char *bytes, size_t room) {
    struct group_head head = {0};
    memcpy(&head, bytes, room < sizeof head ? 0 : sizeof head);
    size_t size = (size_t)head.words * GROUP_ALIGNMENT;
    return size >= sizeof head && size <= room && checksum_at(place, bytes, size) == head.checksum
               ? size
               : 0;
}

/* A row's location names its group in one word. From the top it has the low bits of the segment's
 * number, the offset in units of 8 bytes, and the size in those units, rounded up as a float. */
#define LOCATION_SEGMENT_BITS 20
#define LOCATION_OFFSET_BITS 33
#define LOCATION_SIZE_BITS 11
#define LOCATION_DIGIT_BITS 6

/* No group may begin beyond this. */
#define MOST_SEGMENT_BYTES ((uint64_t)GROUP_ALIGNMENT << LOCATION_OFFSET_BITS)

static inline uint64_t location_at(uint64_t segment, uint64_t offset, uint32_t words) {
    const uint64_t lead = 1 << LOCATION_DIGIT_BITS;
    uint64_t digits = words, shift = 0;
    for (; digits >= 2 * lead; shift++) {
        digits = (digits + 1) / 2;
    }
    return (segment << LOCATION_OFFSET_BITS | offset / GROUP_ALIGNMENT) << LOCATION_SIZE_BITS |
           (shift * lead + digits);
}

static inline uint64_t location_offset(uint64_t location) {
    return (location >> LOCATION_SIZE_BITS) % (UINT64_C(1) << LOCATION_OFFSET_BITS) *
           GROUP_ALIGNMENT;
}

/* At most 1/64 more than the group has. */
static inline size_t location_bytes(uint64_t location) {
    const uint64_t lead = 1 << LOCATION_DIGIT_BITS, size = location % (1 << LOCATION_SIZE_BITS);
    uint64_t shift = MAX(size / lead, UINT64_C(1)) - 1;
    return (size - shift * lead) * GROUP_ALIGNMENT << shift;
}

/* Of the segments with those low bits, the one that is nearest to the log's `newest`. */
static inline uint64_t location_segment(uint64_t location, uint64_t newest) {
    const uint64_t lap = 1 << LOCATION_SEGMENT_BITS;
    uint64_t low = location >> (LOCATION_OFFSET_BITS + LOCATION_SIZE_BITS);
    return low + (MAX(newest + lap / 2, low) - low) / lap * lap;
}
