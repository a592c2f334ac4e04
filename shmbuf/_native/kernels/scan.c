#include "scan.h"

#include "cpu.h"

#include <string.h>

#define SEARCH_BLOCK 256

typedef bool kernel(const char *data, size_t count, const struct check *check);

/* A maximum has no branch, so the compiler turns it into vectors of the target's width. */
#define DEFINE_KERNEL(name, target, type)                                                          \
    target static bool name(const char *data, size_t count, const struct check *check) {           \
        type bias = (type)check->bias, mask = (type)check->mask, top = 0;                          \
        for (size_t i = 0; i < count; i++) {                                                       \
            type bits;                                                                             \
            memcpy(&bits, data + i * sizeof bits, sizeof bits);                                    \
            bits = (type)(bits + bias) & mask;                                                     \
            top = bits > top ? bits : top;                                                         \
        }                                                                                          \
        return top <= check->limit;                                                                \
    }

#define DEFINE_KERNELS(name, target)                                                               \
    DEFINE_KERNEL(name##_8, target, uint8_t)                                                       \
    DEFINE_KERNEL(name##_16, target, uint16_t)                                                     \
    DEFINE_KERNEL(name##_32, target, uint32_t)                                                     \
    DEFINE_KERNEL(name##_64, target, uint64_t)

DEFINE_KERNELS(baseline, )
#ifdef __x86_64__
DEFINE_KERNELS(avx2, FOR_AVX2)
DEFINE_KERNELS(avx512, FOR_AVX512)
#endif

static kernel *const kernels[][4] = {
    [VECTORS_BASELINE] = {baseline_8, baseline_16, baseline_32, baseline_64},
#ifdef __x86_64__
    [VECTORS_AVX2] = {avx2_8, avx2_16, avx2_32, avx2_64},
    [VECTORS_AVX512] = {avx512_8, avx512_16, avx512_32, avx512_64},
#endif
};

static bool passes(const struct check *check, const char *data, size_t count) {
    return kernels[cpu_vectors][__builtin_ctzll(check->width)](data, count, check);
}

void checklist_merge(struct checklist *list) {
    list->run_count = 0;
    for (size_t i = 0; i < list->field_count; i++) {
        const struct check *field = &list->fields[i];
        struct check *run = i ? &list->runs[list->run_count - 1] : NULL;
        if (run && run->width == field->width && run->bias == field->bias &&
            run->mask == field->mask && run->limit == field->limit &&
            run->offset + run->count * run->width == field->offset) {
            run->count += field->count;
        } else {
            list->runs[list->run_count++] = *field;
        }
    }
}

bool checklist_passes(const struct checklist *list, const char *record) {
    for (const struct check *run = list->runs; run < list->runs + list->run_count; run++) {
        if (!passes(run, record + run->offset, run->count)) {
            return false;
        }
    }
    return true;
}

bool checklist_passes_all(const struct checklist *list, const char *records, size_t stride,
                          size_t count) {
    const struct check *run = list->runs;
    return list->run_count == 0 || (list->run_count == 1 && run->count * run->width == stride &&
                                    passes(run, records, run->count * count));
}

/* The first bad element from `start` on, or the count. */
static size_t first_bad(const struct check *check, const char *data, size_t start, uint64_t *bits) {
    for (; start < check->count; start += SEARCH_BLOCK) {
        size_t end = MIN(start + SEARCH_BLOCK, check->count);
        if (passes(check, data + start * check->width, end - start)) {
            continue;
        }
        for (size_t i = start; i < end; i++) {
            *bits = 0;
            memcpy(bits, data + i * check->width, check->width);
            if (((*bits + check->bias) & check->mask) > check->limit) {
                return i;
            }
        }
    }
    return check->count;
}

size_t checklist_collect(const struct checklist *list, const char *record, struct finding *found,
                         size_t total, size_t most) {
    for (size_t i = 0; i < list->field_count; i++) {
        const struct check *check = &list->fields[i];
        uint64_t bits = 0;
        size_t element = 0;
        while ((element = first_bad(check, record + check->offset, element, &bits)) <
               check->count) {
            if (total < most) {
                found[total] = (struct finding){check->field, element, bits};
            }
            total++;
            element = (element / check->group + 1) * check->group;
        }
    }
    return total;
}
