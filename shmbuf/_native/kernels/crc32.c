#include "crc32.h"

#include "cpu.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

/* The highest power of x is the lowest bit, here and in every remainder. */
#define POLYNOMIAL 0xedb88320u

/* The remainder of each byte, followed by 0 to 7 bytes of zeros. */
static uint32_t tables[8][256];

static uint32_t times_x(uint32_t remainder, size_t power) {
    while (power--) {
        remainder = remainder >> 1 ^ (remainder & 1 ? POLYNOMIAL : 0);
    }
    return remainder;
}

static uint32_t divide_by_tables(uint32_t remainder, const uint8_t *bytes, size_t size) {
    for (uint64_t eight; size >= sizeof eight; bytes += sizeof eight, size -= sizeof eight) {
        memcpy(&eight, bytes, sizeof eight);
        eight ^= remainder;
        remainder = 0;
        for (int i = 0; i < 8; i++) {
            remainder ^= tables[7 - i][eight >> 8 * i & 0xff];
        }
    }
    while (size--) {
        remainder = remainder >> 8 ^ tables[0][(remainder ^ *bytes++) & 0xff];
    }
    return remainder;
}

#ifdef __x86_64__

/* Folding, as in Intel's "Fast CRC Computation for Generic Polynomials Using PCLMULQDQ". To fold 16
 * bytes is to replace them by a product that leaves the same remainder, and lies further on. */
#define FOR_FOLDING __attribute__((target("pclmul")))
#define FOR_WIDE_FOLDING __attribute__((target("pclmul,avx512f,vpclmulqdq")))

static __m128i by_16_bytes, by_64_bytes, by_256_bytes;
static bool folds, folds_wide;

static __m128i factors_for(size_t bytes) {
    const uint32_t one = 1u << 31;
    return _mm_set_epi64x(times_x(one, 8 * bytes - 33), times_x(one, 8 * bytes + 31));
}

static void find_instructions(void) {
    __builtin_cpu_init();
    folds = __builtin_cpu_supports("pclmul");
    folds_wide = __builtin_cpu_supports("vpclmulqdq");
    by_16_bytes = factors_for(16);
    by_64_bytes = factors_for(64);
    by_256_bytes = factors_for(256);
}

FOR_FOLDING static inline __m128i fold(__m128i earlier, __m128i factors, __m128i later) {
    return _mm_clmulepi64_si128(earlier, factors, 0x00) ^
           _mm_clmulepi64_si128(earlier, factors, 0x11) ^ later;
}

FOR_WIDE_FOLDING static inline __m512i fold_wide(__m512i earlier, __m128i factors, __m512i later) {
    __m512i all = _mm512_broadcast_i32x4(factors);
    return _mm512_clmulepi64_epi128(earlier, all, 0x00) ^
           _mm512_clmulepi64_epi128(earlier, all, 0x11) ^ later;
}

/* `sums` stands for the first 64 bytes, and then for as many as this returns. */
FOR_WIDE_FOLDING static size_t fold_most(__m128i *sums, const uint8_t *bytes, size_t size) {
    __m512i wide[4];
    size_t at = sizeof wide;
    for (size_t i = 0; i < 4; i++) {
        wide[i] = _mm512_loadu_si512(i ? (const void *)(bytes + 64 * i) : sums);
    }
    for (; at + sizeof wide <= size; at += sizeof wide) {
        for (size_t i = 0; i < 4; i++) {
            wide[i] = fold_wide(wide[i], by_256_bytes, _mm512_loadu_si512(bytes + at + 64 * i));
        }
    }
    for (size_t i = 1; i < 4; i++) {
        wide[0] = fold_wide(wide[0], by_64_bytes, wide[i]);
    }
    _mm512_storeu_si512(sums, wide[0]);
    return at;
}

static inline __m128i sixteen_at(const uint8_t *bytes) {
    return _mm_loadu_si128((const __m128i *)bytes);
}

FOR_FOLDING static uint32_t divide(uint32_t remainder, const uint8_t *bytes, size_t size) {
    __m128i sums[4];
    if (!folds || cpu_vectors == VECTORS_BASELINE || size < sizeof sums) {
        return divide_by_tables(remainder, bytes, size);
    }
    memcpy(sums, bytes, sizeof sums);
    sums[0] ^= _mm_cvtsi32_si128((int)remainder);
    bool wide = folds_wide && cpu_vectors == VECTORS_AVX512 && size >= 512;
    size_t at = wide ? fold_most(sums, bytes, size) : sizeof sums;
    for (; at + sizeof sums <= size; at += sizeof sums) {
        for (size_t i = 0; i < 4; i++) {
            sums[i] = fold(sums[i], by_64_bytes, sixteen_at(bytes + at + 16 * i));
        }
    }
    __m128i sum = sums[0];
    for (size_t i = 1; i < 4; i++) {
        sum = fold(sum, by_16_bytes, sums[i]);
    }
    for (; at + sizeof sum <= size; at += sizeof sum) {
        sum = fold(sum, by_16_bytes, sixteen_at(bytes + at));
    }
    remainder = divide_by_tables(0, (const uint8_t *)&sum, sizeof sum);
    return divide_by_tables(remainder, bytes + at, size - at);
}

#elif defined(__aarch64__)

static bool has_instruction;

static void find_instructions(void) {
    has_instruction = getauxval(AT_HWCAP) & HWCAP_CRC32;
}

static uint32_t divide(uint32_t remainder, const uint8_t *bytes, size_t size) {
    for (uint64_t eight; has_instruction && size >= 8; bytes += 8, size -= 8) {
        memcpy(&eight, bytes, sizeof eight);
        __asm__(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(remainder) : "r"(eight));
    }
    return divide_by_tables(remainder, bytes, size);
}

#else
#define find_instructions() ((void)0)
#define divide divide_by_tables
#endif

__attribute__((constructor)) static void prepare(void) {
    for (size_t zeros = 0; zeros < 8; zeros++) {
        for (uint32_t byte = 0; byte < 256; byte++) {
            tables[zeros][byte] = times_x(zeros ? tables[zeros - 1][byte] : byte, 8);
        }
    }
    find_instructions();
}

uint32_t crc32_of(uint32_t crc, const void *bytes, size_t size) {
    return ~divide(~crc, bytes, size);
}
