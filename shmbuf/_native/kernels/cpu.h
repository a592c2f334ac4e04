/* Which vector instructions the kernels use. The build itself assumes only the baseline. */
#pragma once

enum vectors { VECTORS_BASELINE, VECTORS_AVX2, VECTORS_AVX512 };

extern enum vectors cpu_vectors;

/* Takes the widest that this processor has, up to `most`. */
void cpu_choose(enum vectors most);

#ifdef __x86_64__
#define FOR_AVX2 __attribute__((target("avx2")))
#define FOR_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl")))
#endif
