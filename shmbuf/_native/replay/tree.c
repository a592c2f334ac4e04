#include "tree.h"

#include "../kernels/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

size_t tree_init(struct tree *tree, float *nodes, size_t leaves) {
    size_t used = 0;
    tree->depth = 0;
    tree->has_holes = false;
    do {
        size_t groups = (leaves + FAN_OUT - 1) / FAN_OUT;
        tree->levels[tree->depth] = nodes + used;
        tree->sizes[tree->depth++] = groups * FAN_OUT;
        used += groups * FAN_OUT;
        leaves = groups;
    } while (leaves > 1);
    return used;
}

static float sum_of(const float *group) {
    float quarters[4];
    for (int i = 0; i < 4; i++) {
        quarters[i] = (group[i] + group[i + 4]) + (group[i + 8] + group[i + 12]);
    }
    return (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
}

float tree_total(const struct tree *tree) {
    return sum_of(tree->levels[tree->depth - 1]);
}

/* The nodes are those of the level below `level`. */
static void refresh_from(struct tree *tree, size_t level, size_t first, size_t end) {
    for (; level < tree->depth; level++) {
        first /= FAN_OUT;
        end = (end + FAN_OUT - 1) / FAN_OUT;
        for (size_t node = first; node < end; node++) {
            tree->levels[level][node] = sum_of(tree->levels[level - 1] + node * FAN_OUT);
        }
    }
}

void tree_refresh_range(struct tree *tree, size_t first, size_t end) {
    if (first < end) { /* an empty range would round outwards, to leaves that may have no memory */
        refresh_from(tree, 1, first, end);
    }
}

void tree_clear_groups(struct tree *tree, size_t first, size_t end) {
    if (tree->depth > 1 && first < end) {
        for (size_t group = first; group < end; group++) {
            tree->levels[1][group] = 0;
        }
        refresh_from(tree, 2, first, end);
    }
}

void tree_refresh_each(struct tree *tree, size_t *leaves, size_t count) {
    for (size_t level = 1; level < tree->depth; level++) {
        if (tree->sizes[level] <= count && !tree->has_holes) {
            refresh_from(tree, level, 0, tree->sizes[level - 1]);
            return;
        }
        for (size_t i = 0; i < count; i++) {
            size_t node = leaves[i] /= FAN_OUT;
            tree->levels[level][node] = sum_of(tree->levels[level - 1] + node * FAN_OUT);
        }
        CRASH_POINT("tree.half_refreshed");
    }
}

static size_t child_by_exact_sums(const float *group, double *mass) {
    double before[FAN_OUT], sum = 0;
    size_t child = 0;
    for (size_t i = 0; i < FAN_OUT; i++) {
        before[i] = sum;
        sum += group[i];
        child += sum <= *mass;
    }
    if (child == FAN_OUT) { /* rounding carried the mass past the last child that has any */
        for (child--; child > 0 && !(group[child] > 0); child--) {
        }
    }
    *mass -= before[child];
    return child;
}

typedef float four_floats __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t four_ints __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (four_ints){__VA_ARGS__})
#endif

/* Stores the running sums of a group, and counts those up to `sought` instead of branching, since
 * which child it is cannot be predicted. Both forms add in one order, so a seed draws alike. */
static inline size_t sums_up_to(const float *group, float sought, float *running) {
    four_floats zero = {0}, carried = zero;
    four_ints passed = {0};
    for (size_t i = 0; i < FAN_OUT; i += 4) {
        four_floats sums = *(const four_floats *)(group + i);
        sums += SHUFFLE(zero, sums, 3, 4, 5, 6);
        sums += SHUFFLE(zero, sums, 0, 1, 4, 5);
        *(four_floats *)(running + i) = sums += carried;
        carried = SHUFFLE(sums, sums, 3, 3, 3, 3);
        passed -= sums <= sought;
    }
    passed += SHUFFLE(passed, passed, 2, 3, 0, 1);
    return (size_t)(passed[0] + passed[1]);
}

#ifdef __x86_64__
FOR_AVX512 static inline size_t sums_up_to_avx512(const float *group, float sought,
                                                  float *running) {
    __m512 sums = _mm512_loadu_ps(group);
    sums += _mm512_maskz_permute_ps(0xeeee, sums, 0x90);
    sums += _mm512_maskz_permute_ps(0xcccc, sums, 0x40);
    for (int i = 4; i < FAN_OUT; i += 4) {
        __m512 carried = _mm512_permutexvar_ps(_mm512_set1_epi32(i - 1), sums);
        sums = _mm512_mask_add_ps(sums, (__mmask16)(0xf << i), sums, carried);
    }
    _mm512_storeu_ps(running, sums);
    return (size_t)__builtin_popcount(_mm512_cmp_ps_mask(sums, _mm512_set1_ps(sought), _CMP_LE_OQ));
}
#endif

/* Takes every search one level down. Running sums in floats are as exact as the tree's own, but may
 * point at a child that has nothing. */
#define DEFINE_DESCEND(name, target, count_sums)                                                   \
    target static void name(const float *nodes, size_t size, const float *below,                   \
                            double *restrict masses, size_t *restrict found, size_t count) {       \
        _Alignas(CACHE_LINE) float running[2 * FAN_OUT] = {0};                                     \
        for (size_t i = 0; i < count; i++) {                                                       \
            size_t group = MIN(found[i] * FAN_OUT, size - FAN_OUT);                                \
            size_t child = count_sums(nodes + group, (float)masses[i], running + FAN_OUT);         \
            if (child < FAN_OUT && nodes[group + child] > 0) {                                     \
                masses[i] = __builtin_fabs(masses[i] - running[FAN_OUT - 1 + child]);              \
            } else {                                                                               \
                child = child_by_exact_sums(nodes + group, &masses[i]);                            \
            }                                                                                      \
            found[i] = group + child;                                                              \
            if (below) {                                                                           \
                __builtin_prefetch(below + found[i] * FAN_OUT);                                    \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_DESCEND(descend, , sums_up_to)
#ifdef __x86_64__
DEFINE_DESCEND(descend_avx512, FOR_AVX512, sums_up_to_avx512)
#else
#define descend_avx512 descend
#endif

/* All searches go down one level together, so that their cache misses overlap. */
void tree_find(const struct tree *tree, double *masses, size_t *leaves, size_t count) {
    for (size_t i = 0; i < count; i++) {
        leaves[i] = 0;
    }
    for (size_t level = tree->depth; level-- > 0;) {
        (cpu_vectors == VECTORS_AVX512 ? descend_avx512 : descend)(
            tree->levels[level], tree->sizes[level], level ? tree->levels[level - 1] : NULL, masses,
            leaves, count);
    }
}
