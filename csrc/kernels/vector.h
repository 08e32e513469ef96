/* Vector types for the instruction set that defined LANES, REGISTERS and TARGET.
 *
 * Arithmetic, comparisons and bit operations are the compiler's own. An instruction set adds what
 * the compiler would do badly, and then includes "kernels/table.h":
 *
 *   v_max, v_fma, vd_fma   as named; where v_fma is not fused, V_FUSED names one that is
 *   v_max_each             lane i of the result is the largest lane of vector i
 *   v_sum_each             the sums of four vectors, whose lanes all add up in one order
 *   v_unordered            all ones where either argument is NaN
 *   v_at_least             one bit a lane
 *   v_from_half, v_widen   float16 to float32 and float32 to float64, from memory
 *   v_from_bfloat          bfloat16 to float32, from memory
 *   v_multiply_low         the 64-bit products of the low halves
 *   v_multiply_pairs       in each lane, the sum of the products of its two 16-bit halves: those
 *                          of the first are from 0 to 255, and of the second within 32,000 of 0
 *   v_multiply_bytes       the same for the two bytes of each 16 bits: those of the first are from
 *                          0 to 15, and those of the second have a sign
 *   v_zip_even, v_zip_odd  a0 b0 a2 b2 ... and a1 b1 a3 b3 ... */
#ifndef PD_VECTOR_H
#define PD_VECTOR_H

#include <string.h>

#include "kernels/kernels.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernels assume a little-endian CPU");

#define INLINE static inline __attribute__((always_inline)) TARGET
#define KERNEL static TARGET
#define NO_UNROLL _Pragma("GCC unroll 1")
/* Given a count, Clang unrolls before inlining has made a loop's length a constant. A tile then
 * spills registers, and takes minutes to compile under a sanitizer. */
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
/* Stops the compiler from loading a value again for each use. */
#ifndef IN_REGISTER
#define IN_REGISTER(vector) (void)(vector)
#endif
#ifndef V_FUSED
#define V_FUSED v_fma
#endif
/* v_fma, with the result in the register of the sum. Left to choose, GCC spills a tile that needs
 * nearly all registers, which halves its speed. */
#ifndef V_ACCUMULATE
#define V_ACCUMULATE v_fma
#endif
/* Adds to each lane the two products of its bfloat16 halves. Only an instruction set that defines
 * this asks for `pairs` in "kernels/dots.h". */
#ifndef V_DOT_PAIRS
#define V_DOT_PAIRS(a, b, c) (c)
#endif
#define WIDE_LANES (LANES / 2)
#define LINE_VECTORS (PD_LINE / LANES)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t v_halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t v_shorts __attribute__((vector_size(4 * LANES)));
typedef float v_four __attribute__((vector_size(16)));
typedef double vd __attribute__((vector_size(4 * LANES)));
typedef uint64_t vq __attribute__((vector_size(4 * LANES)));

INLINE vf v_load(const void *from)
{
    vf value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void v_store(void *to, vf value)
{
    memcpy(to, &value, sizeof value);
}

INLINE vf v_all(float value)
{
    return value - (vf){0};
}

/* The same four bytes in each lane. */
INLINE vu v_all_words(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (vu){0};
}

INLINE vd vd_all(double value)
{
    return value - (vd){0};
}

INLINE vf v_keep(vi where, vf value)
{
    return (vf)(where & (vi)value);
}

INLINE vf v_choose(vi where, vf yes, vf no)
{
    return (vf)((where & (vi)yes) | (~where & (vi)no));
}

#endif
