/* Eight lanes: AVX2 with FMA and F16C. */
#include "kernels/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES ((size_t)8)
#define REGISTERS 16
#define TARGET __attribute__((target("avx2,fma,f16c,bmi,popcnt")))
#define IN_REGISTER(vector) __asm__("" : "+x"(vector))
#define V_ACCUMULATE accumulate
#include "kernels/vector.h"

INLINE vf v_max(vf a, vf b)
{
    return _mm256_max_ps(a, b);
}

INLINE vf v_fma(vf a, vf b, vf c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vf accumulate(vf a, vf b, vf sum)
{
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vd vd_fma(vd a, vd b, vd c)
{
    return _mm256_fmadd_pd(a, b, c);
}

INLINE vf max_of_pairs(vf a, vf b)
{
    return v_max(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
}

INLINE vf v_max_each(const vf *v)
{
    vf low = max_of_pairs(max_of_pairs(v[0], v[1]), max_of_pairs(v[2], v[3]));
    vf high = max_of_pairs(max_of_pairs(v[4], v[5]), max_of_pairs(v[6], v[7]));
    return v_max(_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31));
}

INLINE vf sum_of_pairs(vf a, vf b)
{
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
}

INLINE v_four v_sum_each(vf a, vf b, vf c, vf d)
{
    const vf halves = sum_of_pairs(sum_of_pairs(a, b), sum_of_pairs(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

INLINE vi v_unordered(vf a, vf b)
{
    return (vi)_mm256_cmp_ps(a, b, _CMP_UNORD_Q);
}

INLINE uint64_t v_at_least(vf a, vf b)
{
    return (uint32_t)_mm256_movemask_ps((vf)(a >= b));
}

INLINE vf v_from_half(const void *from)
{
    __m128i halves;
    memcpy(&halves, from, sizeof halves);
    return _mm256_cvtph_ps(halves);
}

/* The load fills both halves, so that one shuffle is all the work. */
INLINE vf v_from_bfloat(const void *from)
{
    __m128i halves;
    memcpy(&halves, from, sizeof halves);
    const vu places = (vu){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000U + 0x01008080U;
    return (vf)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), (__m256i)places);
}

INLINE vd v_widen(const float *from)
{
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
}

INLINE vq v_multiply_low(vq a, vq b)
{
    return (vq)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

INLINE vu v_multiply_pairs(vu a, vu b)
{
    return (vu)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE vu v_multiply_bytes(vu a, vu b)
{
    return (vu)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}

INLINE vq v_zip_even(vq a, vq b)
{
    return (vq)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b);
}

INLINE vq v_zip_odd(vq a, vq b)
{
    return (vq)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b);
}

#include "kernels/table.h"
const pd_kernels pd_kernels_avx2 = KERNEL_TABLE("avx2");
#endif
