#include "mask.h"

#include "../kernels/stream.h"

#include <string.h>

/* Envs are tested this many at a time, and singly only where that fails. */
#define ENVS_PER_TEST 32

static bool part_passes(struct check check, size_t first, size_t count, const char *data) {
    check.offset += first * check.width;
    check.count = count;
    return checklist_passes(&(struct checklist){1, 1, &check, &check}, data);
}

static void mark_bad_envs(const struct check *check, size_t envs, const char *data, bool *valid) {
    size_t each = check->count / envs;
    for (size_t start = 0; start < envs; start += ENVS_PER_TEST) {
        size_t end = MIN(start + ENVS_PER_TEST, envs);
        if (!part_passes(*check, start * each, (end - start) * each, data)) {
            for (size_t env = start; env < end; env++) {
                valid[env] = valid[env] && part_passes(*check, env * each, each, data);
            }
        }
    }
}

/* Returns how many envs are valid. A bad value in a field without envs spoils them all. */
static size_t find_valid_envs(const struct checklist *checks, const struct env_layout *layout,
                              const char *data, bool *valid) {
    const struct env_field *field = layout->fields, *end = field + layout->field_count;
    memset(valid, true, layout->envs);
    for (size_t i = 0; i < checks->field_count; i++) {
        const struct check *check = &checks->fields[i];
        while (field < end && field->offset < check->offset) {
            field++;
        }
        if (field < end && field->offset == check->offset) {
            mark_bad_envs(check, layout->envs, data, valid);
        } else if (!part_passes(*check, 0, check->count, data)) {
            return 0;
        }
    }
    size_t count = 0;
    for (size_t env = 0; env < layout->envs; env++) {
        count += valid[env];
    }
    return count;
}

bool ring_mask(struct ring *ring, const struct env_layout *layout, const struct lease *lease,
               bool *valid) {
    char *data = lease->data;
    size_t valid_count = find_valid_envs(ring->checks, layout, data, valid);
    if (!valid_count) {
        return false;
    }
    CRASH_POINT("mask.found");
    store_relaxed(&ring->slots[lease->slot].published, 0);
    fence_release();   /* [reuse] */
    fence_streaming(); /* a large memset streams */
    CRASH_POINT("mask.withdrawn");
    for (size_t i = 0; i < layout->field_count; i++) {
        const struct env_field *field = &layout->fields[i];
        for (size_t env = 0; env < layout->envs; env++) {
            if (!valid[env]) {
                memset(data + field->offset + env * field->env_bytes, 0, field->env_bytes);
                CRASH_POINT("mask.zeroing");
            }
        }
    }
    count_up(&ring->control[MASKED_ENVS], layout->envs - valid_count);
    return true;
}
