/* Finding bad values. One integer test serves every dtype: ((bits + bias) & mask) > limit.
 * For a float the mask drops the sign, and NaN and Inf lie above every finite magnitude. */
#pragma once

#include "../shared.h"

struct check {
    size_t offset, count; /* of bytes, and of elements */
    size_t group;         /* elements that share one finding: a row's field, or one env's part */
    uint64_t width, bias, mask, limit;
    uint64_t field;
};

struct finding {
    uint64_t field, element, bits;
};

struct checklist {
    size_t field_count, run_count;
    struct check *fields;
    struct check *runs; /* neighbouring fields with the same test, merged */
};

/* `fields` must be in order of offset, and `runs` must have room for as many. */
void checklist_merge(struct checklist *list);

bool checklist_passes(const struct checklist *list, const char *record);

/* Whether one pass over `count` records shows them all clean. False also means "cannot tell". */
bool checklist_passes_all(const struct checklist *list, const char *records, size_t stride,
                          size_t count);

/* Adds to the `total` findings so far, of which `found` keeps the first `most`. */
size_t checklist_collect(const struct checklist *list, const char *record, struct finding *found,
                         size_t total, size_t most);
