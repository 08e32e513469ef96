/* Sixteen lanes: AVX-512 F, BW and DQ. A second table multiplies bfloat16 with AVX512-BF16. */
#include "kernels/kernels.h"

#ifdef __x86_64__
/* The C tests define TARGET, and supply these intrinsics, on CPUs that lack them. */
#ifndef TARGET
#include <immintrin.h>
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,bmi,popcnt")))
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#define V_ACCUMULATE accumulate
#define V_DOT_PAIRS dot_pairs
#define HAS_ASSEMBLY
#endif

#define LANES ((size_t)16)
#define REGISTERS 32
#include "kernels/vector.h"

INLINE vf v_max(vf a, vf b)
{
    return _mm512_max_ps(a, b);
}

INLINE vf v_fma(vf a, vf b, vf c)
{
    return _mm512_fmadd_ps(a, b, c);
}

#ifdef HAS_ASSEMBLY
INLINE vf accumulate(vf a, vf b, vf sum)
{
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* The intrinsic would need a wider TARGET, and so a second copy of every kernel. */
INLINE vf dot_pairs(vf a, vf b, vf sum)
{
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

INLINE vd vd_fma(vd a, vd b, vd c)
{
    return _mm512_fmadd_pd(a, b, c);
}

INLINE vf max_of_pairs(vf a, vf b)
{
    const vi even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return v_max(_mm512_permutex2var_ps(a, (__m512i)even, b),
                 _mm512_permutex2var_ps(a, (__m512i)(even + 1), b));
}

INLINE vf max_of_fours(const vf *v)
{
    return max_of_pairs(max_of_pairs(v[0], v[1]), max_of_pairs(v[2], v[3]));
}

INLINE vf v_max_each(const vf *v)
{
    vf fours[4] = {max_of_fours(v), max_of_fours(v + 4), max_of_fours(v + 8), max_of_fours(v + 12)};
    return max_of_fours(fours);
}

INLINE vf sum_of_pairs(vf a, vf b)
{
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
}

INLINE v_four v_sum_each(vf a, vf b, vf c, vf d)
{
    const vf sums = sum_of_pairs(sum_of_pairs(a, b), sum_of_pairs(c, d));
    const v_four low = _mm512_castps512_ps128(sums) + _mm512_extractf32x4_ps(sums, 1);
    return low + (_mm512_extractf32x4_ps(sums, 2) + _mm512_extractf32x4_ps(sums, 3));
}

INLINE vi v_unordered(vf a, vf b)
{
    return (vi)_mm512_movm_epi32(_mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q));
}

INLINE uint64_t v_at_least(vf a, vf b)
{
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}

INLINE vf v_from_half(const void *from)
{
    __m256i halves;
    memcpy(&halves, from, sizeof halves);
    return _mm512_cvtph_ps(halves);
}

INLINE vf v_from_bfloat(const void *from)
{
    __m256i halves;
    memcpy(&halves, from, sizeof halves);
    const vu places = (vu){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return (vf)_mm512_maskz_permutexvar_epi16(0xAAAAAAAAU, (__m512i)places,
                                              _mm512_broadcast_i64x4(halves));
}

INLINE vd v_widen(const float *from)
{
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
}

INLINE vq v_multiply_low(vq a, vq b)
{
    return (vq)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}

INLINE vu v_multiply_pairs(vu a, vu b)
{
    return (vu)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

INLINE vu v_multiply_bytes(vu a, vu b)
{
    return (vu)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

INLINE vq v_zip_even(vq a, vq b)
{
    return (vq)_mm512_unpacklo_epi64((__m512i)a, (__m512i)b);
}

INLINE vq v_zip_odd(vq a, vq b)
{
    return (vq)_mm512_unpackhi_epi64((__m512i)a, (__m512i)b);
}

#include "kernels/table.h"
const pd_kernels pd_kernels_avx512 = KERNEL_TABLE("avx512");

static bool has_pairs(const pd_dots *job)
{
    return job->x_dtype == PD_BFLOAT16 && job->dtype == PD_BFLOAT16;
}

KERNEL void pack_pairs(const pd_dots *job, const void *x, size_t depth)
{
    if (has_pairs(job)) {
        pack_tiles(job, x, depth, PD_BFLOAT16, true);
    } else {
        pack(job, x, depth);
    }
}

KERNEL void dots_of_pairs(const pd_dots *job)
{
    if (has_pairs(job)) {
        dot_products(job, PD_BFLOAT16, true);
    } else {
        dots(job);
    }
}

const pd_kernels pd_kernels_avx512_bf16 =
    KERNEL_TABLE_WITH("avx512_bf16", pack_pairs, dots_of_pairs);
#endif
