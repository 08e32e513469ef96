/* Four lanes with no intrinsics: runs on any CPU that the compiler knows. */
#define LANES ((size_t)4)
#define REGISTERS 16
#define TARGET
#define V_FUSED v_fused
#include "kernels/vector.h"

INLINE vf v_max(vf a, vf b)
{
    for (size_t i = 0; i < LANES; i++) {
        a[i] = a[i] > b[i] ? a[i] : b[i];
    }
    return a;
}

INLINE vf v_fma(vf a, vf b, vf c)
{
    return a * b + c;
}

/* The product is exact in float64. A sum that is not is made odd, so that rounding it again gives
 * what rounding once would. libm's fmaf is far slower on an old CPU. */
INLINE vf v_fused(vf a, vf b, vf c)
{
    for (size_t i = 0; i < LANES; i++) {
        const double product = (double)a[i] * b[i];
        double sum = product + c[i];
        const double added = sum - product;
        const double lost = (product - (sum - added)) + (c[i] - added);
        uint64_t bits;
        memcpy(&bits, &sum, sizeof bits);
        if (lost < 0 || lost > 0) {
            bits = (bits - ((lost < 0) != (sum < 0))) | 1;
        }
        memcpy(&sum, &bits, sizeof sum);
        a[i] = (float)sum;
    }
    return a;
}

INLINE vd vd_fma(vd a, vd b, vd c)
{
    return a * b + c;
}

INLINE vf max_of_pairs(vf a, vf b)
{
    return v_max((vf){a[0], a[2], b[0], b[2]}, (vf){a[1], a[3], b[1], b[3]});
}

INLINE vf v_max_each(const vf *v)
{
    return max_of_pairs(max_of_pairs(v[0], v[1]), max_of_pairs(v[2], v[3]));
}

INLINE vf sum_of_pairs(vf a, vf b)
{
    return (vf){a[0], a[2], b[0], b[2]} + (vf){a[1], a[3], b[1], b[3]};
}

INLINE v_four v_sum_each(vf a, vf b, vf c, vf d)
{
    return sum_of_pairs(sum_of_pairs(a, b), sum_of_pairs(c, d));
}

INLINE vi v_unordered(vf a, vf b)
{
    return ~((a < b) | (a >= b));
}

INLINE uint64_t v_at_least(vf a, vf b)
{
    vi bits = (a >= b) & (vi){1, 2, 4, 8};
    return (uint32_t)(bits[0] | bits[1] | bits[2] | bits[3]);
}

INLINE vf v_from_half(const void *from)
{
    uint16_t half[LANES];
    memcpy(half, from, sizeof half);
    vu bits = {half[0], half[1], half[2], half[3]};
    /* Moved into place, the exponent is 112 too small; that holds for subnormals too. */
    vu magnitude = (vu)((vf)((bits & 0x7FFFU) << 13) * 0x1p112F);
    vu special = (vu)((bits & 0x7C00U) == 0x7C00U) & 0x7F800000U;
    return (vf)(magnitude | special | (bits & 0x8000U) << 16);
}

INLINE vf v_from_bfloat(const void *from)
{
    v_halves halves;
    memcpy(&halves, from, sizeof halves);
    return (vf)(__builtin_convertvector(halves, vu) << 16);
}

INLINE vd v_widen(const float *from)
{
    return (vd){from[0], from[1]};
}

INLINE vq v_multiply_low(vq a, vq b)
{
    return (vq){(uint64_t)(uint32_t)a[0] * (uint32_t)b[0],
                (uint64_t)(uint32_t)a[1] * (uint32_t)b[1]};
}

/* The sum is under 2^24, so it is exact in float32, which old CPUs multiply faster. */
INLINE vu v_multiply_pairs(vu a, vu b)
{
    const vf low = __builtin_convertvector((vi)(a & 0xFFFFU), vf) *
                   __builtin_convertvector((vi)(b << 16) >> 16, vf);
    const vf high =
        __builtin_convertvector((vi)(a >> 16), vf) * __builtin_convertvector((vi)b >> 16, vf);
    return (vu) __builtin_convertvector(low + high, vi);
}

INLINE vu v_multiply_bytes(vu a, vu b)
{
    typedef int16_t signed_shorts __attribute__((vector_size(4 * LANES)));
    const v_shorts low = (v_shorts)((signed_shorts)((v_shorts)b << 8) >> 8);
    const v_shorts high = (v_shorts)((signed_shorts)b >> 8);
    return (vu)(((v_shorts)a & 255) * low + ((v_shorts)a >> 8) * high);
}

INLINE vq v_zip_even(vq a, vq b)
{
    return (vq){a[0], b[0]};
}

INLINE vq v_zip_odd(vq a, vq b)
{
    return (vq){a[1], b[1]};
}

#include "kernels/table.h"
const pd_kernels pd_kernels_portable = KERNEL_TABLE("portable");
