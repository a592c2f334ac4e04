#include "cast.h"

#include "cpu.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Runs `action` on each `value`, which is `element` of `row`, in the order of their addresses. The
 * first loop's step is a constant, so that the compiler turns it into vectors. */
#define EACH_VALUE(type, grid, action)                                                             \
    if (grid.step == sizeof(type)) {                                                               \
        EACH_ALONG(row, grid.rows, element, grid.elements, type, grid, sizeof(type), action)       \
    } else if (grid.rows == 1 || labs(grid.step) < labs(grid.stride)) {                            \
        EACH_ALONG(row, grid.rows, element, grid.elements, type, grid, grid.step, action)          \
    } else {                                                                                       \
        EACH_ALONG(element, grid.elements, row, grid.rows, type, grid, grid.step, action)          \
    }

#define EACH_ALONG(outer, outer_count, inner, inner_count, type, grid, step, action)               \
    for (ptrdiff_t outer = 0; outer < (ptrdiff_t)outer_count; outer++) {                           \
        for (ptrdiff_t inner = 0; inner < (ptrdiff_t)inner_count; inner++) {                       \
            type value;                                                                            \
            memcpy(&value, grid.data + row * grid.stride + element * (ptrdiff_t)step,              \
                   sizeof value);                                                                  \
            action;                                                                                \
        }                                                                                          \
    }

#define DEFINE_COPY(name, from_type, to_type, expression)                                          \
    static void name(char *restrict to, size_t to_stride, const struct grid *from) {               \
        const struct grid grid = *from;                                                            \
        EACH_VALUE(from_type, grid, {                                                              \
            to_type result = (to_type)(expression);                                                \
            memcpy(to + (size_t)row * to_stride + (size_t)element * sizeof result, &result,        \
                   sizeof result);                                                                 \
        })                                                                                         \
    }

/* `excess` is 0 for a value that fits. It has no comparison, which the baseline's vectors lack for
 * 64 bits. */
#define DEFINE_FITS_FROM(type, name, excess)                                                       \
    static bool name(const struct grid *from) {                                                    \
        const struct grid grid = *from;                                                            \
        type any = 0;                                                                              \
        EACH_VALUE(type, grid, any |= (excess))                                                    \
        return !any;                                                                               \
    }

#define DEFINE_FITS(name, excess) DEFINE_FITS_FROM(uint64_t, name, excess)

/* As the bits of floats. */
#define LARGEST_FLOAT16 UINT32_C(0x477fe000)
#define LARGEST_BFLOAT16 UINT32_C(0x7f7f0000)

/* Whether the bits in `value` are those of a finite number whose magnitude is above `largest`. */
#define FLOAT_EXCEEDS(largest)                                                                     \
    (((largest) - (value & INT32_MAX)) & ((value & INT32_MAX) - UINT32_C(0x7f800000))) >> 31
#define DOUBLE_EXCEEDS(largest)                                                                    \
    (((largest) - (value & INT64_MAX)) & ((value & INT64_MAX) - UINT64_C(0x7ff0000000000000))) >> 63

DEFINE_FITS_FROM(uint32_t, float32_fits_float16, FLOAT_EXCEEDS(LARGEST_FLOAT16))
DEFINE_FITS_FROM(uint32_t, float32_fits_bfloat16, FLOAT_EXCEEDS(LARGEST_BFLOAT16))
DEFINE_FITS_FROM(uint16_t, bfloat16_fits_float16,
                 (value & INT16_MAX) > 0x477f && (value & INT16_MAX) < 0x7f80)
DEFINE_FITS(fits_float16, DOUBLE_EXCEEDS(UINT64_C(0x40effc0000000000)))
DEFINE_FITS(fits_bfloat16, DOUBLE_EXCEEDS(UINT64_C(0x47efe00000000000)))
DEFINE_FITS(fits_float32, DOUBLE_EXCEEDS(UINT64_C(0x47efffffe0000000)))
DEFINE_FITS(fits_int8, (value + 0x80) >> 8)
DEFINE_FITS(fits_uint8, value >> 8)
DEFINE_FITS(fits_int16, (value + 0x8000) >> 16)
DEFINE_FITS(fits_uint16, value >> 16)
DEFINE_FITS(fits_int32, (value + 0x80000000) >> 32)
DEFINE_FITS(fits_uint32, value >> 32)
DEFINE_FITS(fits_uint64, value >> 63)

/* Ties go to even. Rounding could carry a NaN's payload over to Inf or zero. */
static inline uint32_t bfloat16_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bool is_nan = (bits & INT32_MAX) > 0x7f800000;
    return (is_nan ? (bits & ~INT32_MAX) | 0x7fc00000 : bits + (bits >> 16 & 1) + 0x7fff) >> 16;
}

/* Ties go to even. Adding 0.5 makes the processor round a value that is subnormal in float16. */
static inline uint32_t float16_of(float value) {
    uint32_t bits, subnormal;
    float shifted = fabsf(value) + 0.5f;
    memcpy(&bits, &value, sizeof bits);
    memcpy(&subnormal, &shifted, sizeof subnormal);
    int32_t magnitude = (int32_t)(bits & INT32_MAX);
    uint32_t normal = ((uint32_t)magnitude - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
    uint32_t special = magnitude > 0x7f800000 ? 0x7e00 | (bits >> 13 & 0x3ff) : 0x7c00;
    uint32_t large = magnitude < 0x47800000 ? normal : special;
    uint32_t is_small = -(uint32_t)(magnitude < 0x38800000);
    return (bits >> 16 & 0x8000) | ((subnormal - 0x3f000000) & is_small) | (large & ~is_small);
}

/* Narrows a double's bits, and sets the last bit if any were lost. Rounding the result to fewer
 * bits then gives what rounding the double would. */
static inline float rounded_to_odd(uint64_t bits) {
    const uint64_t lost = (UINT64_C(1) << 29) - 1;
    double value;
    bits = (bits | ((bits & lost) + lost)) & ~lost;
    memcpy(&value, &bits, sizeof value);
    return (float)value;
}

static inline float float_with_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float from_bfloat16(uint32_t half) {
    return float_with_bits(half << 16);
}

/* A subnormal value is its fraction times 2^-24. The others only need a wider exponent. */
static inline float from_float16(uint32_t half) {
    int32_t magnitude = (int32_t)(half & INT16_MAX);
    uint32_t subnormal, is_small = -(uint32_t)(magnitude < 0x400);
    uint32_t large = ((uint32_t)magnitude << 13) + (magnitude < 0x7c00 ? 0x38000000 : 0x70000000);
    float scaled = (float)magnitude * 0x1p-24f;
    memcpy(&subnormal, &scaled, sizeof subnormal);
    return float_with_bits((half & 0x8000) << 16 | (subnormal & is_small) | (large & ~is_small));
}

DEFINE_COPY(same_8, uint8_t, uint8_t, value)
DEFINE_COPY(same_16, uint16_t, uint16_t, value)
DEFINE_COPY(same_32, uint32_t, uint32_t, value)
DEFINE_COPY(same_64, uint64_t, uint64_t, value)
DEFINE_COPY(bool_to_8, uint8_t, uint8_t, value != 0)
DEFINE_COPY(bool_to_float32, uint8_t, float, value != 0)
DEFINE_COPY(bool_to_float64, uint8_t, double, value != 0)
DEFINE_COPY(uint8_to_float32, uint8_t, float, value)
DEFINE_COPY(int32_to_int64, int32_t, int64_t, value)
DEFINE_COPY(int32_to_float32, int32_t, float, value)
DEFINE_COPY(int64_to_8, uint64_t, uint8_t, value)
DEFINE_COPY(int64_to_16, uint64_t, uint16_t, value)
DEFINE_COPY(int64_to_32, uint64_t, uint32_t, value)
DEFINE_COPY(int64_to_float32, int64_t, float, value)
DEFINE_COPY(int64_to_float64, int64_t, double, value)
DEFINE_COPY(float16_to_bfloat16, uint16_t, uint16_t, bfloat16_of(from_float16(value)))
DEFINE_COPY(float16_to_float32, uint16_t, float, from_float16(value))
DEFINE_COPY(float16_to_float64, uint16_t, double, from_float16(value))
DEFINE_COPY(bfloat16_to_float16, uint16_t, uint16_t, float16_of(from_bfloat16(value)))
DEFINE_COPY(bfloat16_to_float32, uint16_t, float, from_bfloat16(value))
DEFINE_COPY(bfloat16_to_float64, uint16_t, double, from_bfloat16(value))
DEFINE_COPY(float32_to_float16, float, uint16_t, float16_of(value))
DEFINE_COPY(float32_to_bfloat16, float, uint16_t, bfloat16_of(value))
DEFINE_COPY(float32_to_float64, float, double, value)
DEFINE_COPY(float64_to_float16, uint64_t, uint16_t, float16_of(rounded_to_odd(value)))
DEFINE_COPY(float64_to_bfloat16, double, uint16_t, bfloat16_of((float)value))
DEFINE_COPY(float64_to_float32_baseline, double, float, value)

#ifdef __x86_64__
FOR_AVX2 static void float64_to_float32_avx2(char *restrict, size_t, const struct grid *);
DEFINE_COPY(float64_to_float32_avx2, double, float, value)
#endif

/* This is the commonest cast, since NumPy makes float64 by default. */
static void float64_to_float32(char *to, size_t to_stride, const struct grid *from) {
#ifdef __x86_64__
    if (cpu_vectors >= VECTORS_AVX2) {
        float64_to_float32_avx2(to, to_stride, from);
        return;
    }
#endif
    float64_to_float32_baseline(to, to_stride, from);
}

#define CAST(from, to) [NUMBER_##from][NUMBER_##to]

static const struct cast casts[NUMBER_OTHER + 1][NUMBER_OTHER + 1] = {
    CAST(BOOL, BOOL) = {NULL, same_8},
    CAST(BOOL, INT8) = {NULL, bool_to_8},
    CAST(BOOL, UINT8) = {NULL, bool_to_8},
    CAST(BOOL, FLOAT32) = {NULL, bool_to_float32},
    CAST(BOOL, FLOAT64) = {NULL, bool_to_float64},
    CAST(INT8, INT8) = {NULL, same_8},
    CAST(UINT8, UINT8) = {NULL, same_8},
    CAST(UINT8, FLOAT32) = {NULL, uint8_to_float32},
    CAST(INT16, INT16) = {NULL, same_16},
    CAST(UINT16, UINT16) = {NULL, same_16},
    CAST(INT32, INT32) = {NULL, same_32},
    CAST(INT32, INT64) = {NULL, int32_to_int64},
    CAST(INT32, FLOAT32) = {NULL, int32_to_float32},
    CAST(UINT32, UINT32) = {NULL, same_32},
    CAST(INT64, INT8) = {fits_int8, int64_to_8},
    CAST(INT64, UINT8) = {fits_uint8, int64_to_8},
    CAST(INT64, INT16) = {fits_int16, int64_to_16},
    CAST(INT64, UINT16) = {fits_uint16, int64_to_16},
    CAST(INT64, INT32) = {fits_int32, int64_to_32},
    CAST(INT64, UINT32) = {fits_uint32, int64_to_32},
    CAST(INT64, INT64) = {NULL, same_64},
    CAST(INT64, UINT64) = {fits_uint64, same_64},
    CAST(INT64, FLOAT32) = {NULL, int64_to_float32},
    CAST(INT64, FLOAT64) = {NULL, int64_to_float64},
    CAST(UINT64, UINT64) = {NULL, same_64},
    CAST(FLOAT16, FLOAT16) = {NULL, same_16},
    CAST(FLOAT16, BFLOAT16) = {NULL, float16_to_bfloat16},
    CAST(FLOAT16, FLOAT32) = {NULL, float16_to_float32},
    CAST(FLOAT16, FLOAT64) = {NULL, float16_to_float64},
    CAST(BFLOAT16, FLOAT16) = {bfloat16_fits_float16, bfloat16_to_float16},
    CAST(BFLOAT16, BFLOAT16) = {NULL, same_16},
    CAST(BFLOAT16, FLOAT32) = {NULL, bfloat16_to_float32},
    CAST(BFLOAT16, FLOAT64) = {NULL, bfloat16_to_float64},
    CAST(FLOAT32, FLOAT16) = {float32_fits_float16, float32_to_float16},
    CAST(FLOAT32, BFLOAT16) = {float32_fits_bfloat16, float32_to_bfloat16},
    CAST(FLOAT32, FLOAT32) = {NULL, same_32},
    CAST(FLOAT32, FLOAT64) = {NULL, float32_to_float64},
    CAST(FLOAT64, FLOAT16) = {fits_float16, float64_to_float16},
    CAST(FLOAT64, BFLOAT16) = {fits_bfloat16, float64_to_bfloat16},
    CAST(FLOAT64, FLOAT32) = {fits_float32, float64_to_float32},
    CAST(FLOAT64, FLOAT64) = {NULL, same_64},
};

#ifdef __x86_64__
/* Mixed-precision training makes these two common, and the baseline's vectors pack slowly. */
FOR_AVX2
DEFINE_FITS_FROM(uint32_t, avx2_fits_float16, FLOAT_EXCEEDS(LARGEST_FLOAT16))
FOR_AVX2
DEFINE_FITS_FROM(uint32_t, avx2_fits_bfloat16, FLOAT_EXCEEDS(LARGEST_BFLOAT16))
FOR_AVX2
DEFINE_COPY(avx2_to_float16, float, uint16_t, float16_of(value))
FOR_AVX2
DEFINE_COPY(avx2_to_bfloat16, float, uint16_t, bfloat16_of(value))

static const struct cast avx2_float32_to[NUMBER_OTHER + 1] = {
    [NUMBER_FLOAT16] = {avx2_fits_float16, avx2_to_float16},
    [NUMBER_BFLOAT16] = {avx2_fits_bfloat16, avx2_to_bfloat16},
};
#endif

const struct cast *cast_between(enum number from, enum number to) {
#ifdef __x86_64__
    if (from == NUMBER_FLOAT32 && avx2_float32_to[to].copy && cpu_vectors >= VECTORS_AVX2) {
        return &avx2_float32_to[to];
    }
#endif
    return casts[from][to].copy ? &casts[from][to] : NULL;
}
