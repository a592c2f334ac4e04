#include "cpu.h"

enum vectors cpu_vectors = VECTORS_BASELINE;

void cpu_choose(enum vectors most) {
    enum vectors widest = VECTORS_BASELINE;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        widest = VECTORS_AVX512;
    } else if (__builtin_cpu_supports("avx2")) {
        widest = VECTORS_AVX2;
    }
#endif
    cpu_vectors = most < widest ? most : widest;
}
