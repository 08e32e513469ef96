/* Which instruction sets this CPU has. */
#include "kernels/kernels.h"

const pd_kernels *pd_kernels_available(size_t index)
{
    const pd_kernels *tables[4];
    size_t count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
        /* vdpbf16ps has twice the rate of FMA on AMD's cores. Intel's are reported to lose by it.
         */
        const bool has_bf16 = __builtin_cpu_supports("avx512bf16");
        const bool is_amd = __builtin_cpu_is("amd");
        if (has_bf16 && is_amd) {
            tables[count++] = &pd_kernels_avx512_bf16;
        }
        tables[count++] = &pd_kernels_avx512;
        if (has_bf16 && !is_amd) {
            tables[count++] = &pd_kernels_avx512_bf16;
        }
    }
    /* Every CPU with these three has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi")) {
        tables[count++] = &pd_kernels_avx2;
    }
#elif defined(__aarch64__)
    tables[count++] = &pd_kernels_neon;
#endif
    tables[count++] = &pd_kernels_portable;
    return index < count ? tables[index] : NULL;
}
