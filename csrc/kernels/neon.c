/* Four lanes: NEON, which every 64-bit Arm CPU has. */
#include "kernels/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define LANES ((size_t)4)
#define REGISTERS 32
#define TARGET
#define V_ACCUMULATE accumulate
#include "kernels/vector.h"

INLINE vf v_max(vf a, vf b)
{
    return vmaxq_f32(a, b);
}

INLINE vf v_fma(vf a, vf b, vf c)
{
    return vfmaq_f32(c, a, b);
}

/* It is volatile, or GCC would move all of a tile's loads ahead of it, and run out of registers. */
INLINE vf accumulate(vf a, vf b, vf sum)
{
    __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

INLINE vd vd_fma(vd a, vd b, vd c)
{
    return vfmaq_f64(c, a, b);
}

INLINE vf v_max_each(const vf *v)
{
    return vpmaxq_f32(vpmaxq_f32(v[0], v[1]), vpmaxq_f32(v[2], v[3]));
}

INLINE v_four v_sum_each(vf a, vf b, vf c, vf d)
{
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

INLINE vi v_unordered(vf a, vf b)
{
    vf either = vmaxq_f32(a, b); /* passes a NaN on */
    return ~(vi)vceqq_f32(either, either);
}

INLINE uint64_t v_at_least(vf a, vf b)
{
    return vaddvq_u32((uint32x4_t)((a >= b) & (vi){1, 2, 4, 8}));
}

INLINE vf v_from_half(const void *from)
{
    float16x4_t halves;
    memcpy(&halves, from, sizeof halves);
    return vcvt_f32_f16(halves);
}

INLINE vf v_from_bfloat(const void *from)
{
    uint16x4_t halves;
    memcpy(&halves, from, sizeof halves);
    return (vf)vshll_n_u16(halves, 16);
}

INLINE vd v_widen(const float *from)
{
    return vcvt_f64_f32(vld1_f32(from));
}

INLINE vq v_multiply_low(vq a, vq b)
{
    return (vq)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

INLINE vu v_multiply_pairs(vu a, vu b)
{
    const int16x8_t x = (int16x8_t)a;
    const int16x8_t y = (int16x8_t)b;
    return (vu)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE vu v_multiply_bytes(vu a, vu b)
{
    const int8x16_t x = (int8x16_t)a;
    const int8x16_t y = (int8x16_t)b;
    return (vu)vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
}

INLINE vq v_zip_even(vq a, vq b)
{
    return (vq)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
}

INLINE vq v_zip_odd(vq a, vq b)
{
    return (vq)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

#include "kernels/table.h"
const pd_kernels pd_kernels_neon = KERNEL_TABLE("neon");
#endif
