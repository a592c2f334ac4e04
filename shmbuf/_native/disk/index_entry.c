#include "index_entry.h"

#define NO_PRIORITY (-1.0f)

static bool lists_flags(const struct index_head *head) {
    return head->rows >> 24 == 0 && sizeof(uint32_t) * head->flagged < head->rows;
}

static size_t priorities_start(const struct index_head *head) {
    return sizeof *head + head->groups * sizeof(struct group_shape);
}

static size_t flags_start(const struct index_head *head) {
    return priorities_start(head) + head->priorities * sizeof(float);
}

static size_t size_of(const struct index_head *head) {
    return flags_start(head) +
           4 * (lists_flags(head) ? head->flagged : ((size_t)head->rows + 3) / 4);
}

size_t index_entry_encode(const struct index_entry *entry, char *to) {
    struct index_head head = {.first = entry->position << INDEX_LANE_BITS | entry->place.lane,
                              .offset = entry->place.offset,
                              .rows = (uint32_t)entry->rows,
                              .groups = (uint32_t)entry->group_count};
    for (size_t row = 0; row < entry->rows; row++) {
        head.flagged += entry->flags[row] != 0;
    }
    for (size_t row = 0; entry->priorities && !head.priorities && row < entry->rows; row++) {
        head.priorities = entry->priorities[row] == NO_PRIORITY ? 0 : head.rows;
    }
    head.size = (uint32_t)size_of(&head);
    memset(to + head.size - 4, 0, 4);
    memcpy(to, &head, sizeof head);
    memcpy(to + sizeof head, entry->groups, priorities_start(&head) - sizeof head);
    if (head.priorities) {
        memcpy(to + priorities_start(&head), entry->priorities, head.priorities * sizeof(float));
    }
    char *flags = to + flags_start(&head);
    if (!lists_flags(&head)) {
        memcpy(flags, entry->flags, entry->rows);
    }
    for (uint32_t row = 0; lists_flags(&head) && row < head.rows; row++) {
        if (entry->flags[row]) {
            flags = mempcpy(flags, &(uint32_t){row << 8 | entry->flags[row]}, sizeof row);
        }
    }
    head.checksum = checksum_at(entry->place, to, head.size);
    memcpy(to, &head.checksum, sizeof head.checksum);
    return head.size;
}

static struct group_walk walk_of(const struct index_head *head, size_t envs, const char *bytes) {
    return (struct group_walk){bytes + sizeof *head, head->rows / envs, envs,
                               .offset = head->offset};
}

static uint32_t listed_flags(const struct index_head *head, const char *bytes, size_t index) {
    uint32_t item;
    memcpy(&item, bytes + flags_start(head) + index * sizeof item, sizeof item);
    return item;
}

size_t index_entry_check(uint32_t salt, uint64_t segment, size_t envs, const char *bytes,
                         size_t room, struct index_head *head, uint64_t *extent_bytes) {
    if (room < sizeof *head) {
        return 0;
    }
    memcpy(head, bytes, sizeof *head);
    struct disk_place place = {salt, head->first % (1 << INDEX_LANE_BITS), segment, head->offset};
    bool sound = head->size == size_of(head) && head->size <= room && head->rows &&
                 head->rows % envs == 0 && (!head->priorities || head->priorities == head->rows) &&
                 checksum_at(place, bytes, head->size) == head->checksum;
    struct group_walk walk = walk_of(head, envs, bytes);
    for (size_t group = 0; sound && group < head->groups; group++, walk_leave_group(&walk)) {
        sound = walk_enter_group(&walk);
    }
    for (size_t i = 0; sound && lists_flags(head) && i < head->flagged; i++) {
        sound = listed_flags(head, bytes, i) >> 8 < head->rows;
    }
    *extent_bytes = walk.offset - head->offset;
    return sound && walk.env == envs ? head->size : 0;
}

void index_entry_decode(uint64_t segment, size_t envs, const char *bytes, uint8_t *flags,
                        float *priorities, uint64_t *locations) {
    struct index_head head;
    memcpy(&head, bytes, sizeof head);
    for (struct group_walk walk = walk_of(&head, envs, bytes); walk.env < envs;
         walk_leave_group(&walk)) {
        walk_enter_group(&walk);
        uint64_t location = location_at(segment, walk.offset, walk.shape.words);
        for (size_t env = walk.env; env < walk.env + walk.shape.envs; env++) {
            for (size_t step = walk.step; step < walk.step + walk.shape.steps; step++) {
                locations[step * envs + env] = location;
            }
        }
    }
    memcpy(priorities, bytes + priorities_start(&head), head.priorities * sizeof(float));
    for (size_t row = head.priorities; row < head.rows; row++) {
        priorities[row] = NO_PRIORITY;
    }
    if (!lists_flags(&head)) {
        memcpy(flags, bytes + flags_start(&head), head.rows);
        return;
    }
    memset(flags, 0, head.rows);
    for (size_t i = 0; i < head.flagged; i++) {
        uint32_t item = listed_flags(&head, bytes, i);
        flags[item >> 8] = (uint8_t)item;
    }
}
