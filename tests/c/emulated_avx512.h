/* Included ahead of kernels/avx512.c, so that it runs on a CPU with AVX2 only.
 *
 * SIMDe supplies the intrinsics. This tests the file's logic at sixteen lanes, though not the
 * machine code that a real build makes of it. */
#ifndef PD_EMULATED_AVX512_H
#define PD_EMULATED_AVX512_H

#define TARGET
#define V_DOT_PAIRS emulated_dpbf16_ps
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these two. Each converts lane by lane, so it is its 256-bit form twice. */
static inline __m512 emulated_cvtph_ps(__m256i halves)
{
    union {
        __m256 parts[2];
        __m512 whole;
    } result = {{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                 _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}};
    return result.whole;
}

static inline __m512d emulated_cvtps_pd(__m256 floats)
{
    union {
        __m256d parts[2];
        __m512d whole;
    } result = {{_mm256_cvtps_pd(_mm256_castps256_ps128(floats)),
                 _mm256_cvtps_pd(_mm256_extractf128_ps(floats, 1))}};
    return result.whole;
}

static inline __m256 flushed(__m256 x)
{
    const __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), x);
    const __m256 is_subnormal = _mm256_cmp_ps(size, _mm256_set1_ps(0x1p-126F), _CMP_LT_OQ);
    return _mm256_andnot_ps(_mm256_and_ps(is_subnormal, size), x);
}

static inline __m256 flushing_fma(__m256 a, __m256 b, __m256 sum)
{
    return flushed(_mm256_fmadd_ps(flushed(a), flushed(b), flushed(sum)));
}

static inline __m256 even_half(__m256 pairs)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(pairs), 16));
}

/* vdpbf16ps as Intel's manual defines it: two fused multiply-adds in each lane, the odd halves
 * first, which take a subnormal input or result for zero whatever the thread's mode. */
static inline __m512 emulated_dpbf16_ps(__m512 a, __m512 b, __m512 sums)
{
    union {
        __m512 whole;
        __m256 parts[2];
    } left = {a}, right = {b}, result = {sums};
    const __m256 odd_half = _mm256_castsi256_ps(_mm256_set1_epi32((int)0xFFFF0000U));
    for (int i = 0; i < 2; i++) {
        const __m256 x = left.parts[i];
        const __m256 y = right.parts[i];
        __m256 sum = result.parts[i];
        sum = flushing_fma(_mm256_and_ps(x, odd_half), _mm256_and_ps(y, odd_half), sum);
        result.parts[i] = flushing_fma(even_half(x), even_half(y), sum);
    }
    return result.whole;
}

/* Its alias for this one has the wrong arguments. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_pd
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_pd emulated_cvtps_pd

#endif
