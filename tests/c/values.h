/* Scalar code for the values of each dtype. */
#ifndef PD_VALUES_H
#define PD_VALUES_H

#include <math.h>
#include <string.h>

#include "check.h"

static const pd_dtype dtypes[] = {PD_FLOAT32, PD_FLOAT16, PD_BFLOAT16};

static inline size_t width(pd_dtype dtype)
{
    return dtype == PD_FLOAT32 ? 4 : 2;
}

static inline float half_value(uint16_t bits)
{
    int exponent = bits >> 10 & 31;
    float fraction = (float)(bits & 1023);
    float size = exponent == 0   ? ldexpf(fraction, -24)
                 : exponent < 31 ? ldexpf(1024 + fraction, exponent - 25)
                 : fraction == 0 ? INFINITY
                                 : NAN;
    return bits >> 15 ? -size : size;
}

static inline float value_at(const char *values, pd_dtype dtype, size_t i)
{
    uint32_t bits = 0;
    memcpy(&bits, values + i * width(dtype), width(dtype));
    if (dtype == PD_FLOAT16) {
        return half_value((uint16_t)bits);
    }
    bits <<= dtype == PD_BFLOAT16 ? 16 : 0;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline void set_bits(char *values, pd_dtype dtype, size_t i, uint32_t bits)
{
    memcpy(values + i * width(dtype), &bits, width(dtype));
}

/* Of either sign, with a size from 1/8 to 2. */
static inline void fill_values(void *values, pd_dtype dtype, size_t count, uint64_t *state)
{
    const uint32_t fraction = dtype == PD_FLOAT32 ? 23 : dtype == PD_FLOAT16 ? 10 : 7;
    const uint32_t least = dtype == PD_FLOAT16 ? 12 : 124;
    for (size_t i = 0; i < count; i++) {
        const uint32_t word = random_word(state);
        const uint32_t size = (least << fraction) + (word & ((4U << fraction) - 1));
        set_bits(values, dtype, i, size | word >> 31 << (8 * width(dtype) - 1));
    }
}

/* Allows `error` in float32, and then one rounding to the dtype. */
static inline bool is_near(double got, double exact, double error, pd_dtype dtype)
{
    if (dtype != PD_FLOAT32) {
        const double size = fabs(exact) + error;
        error += dtype == PD_FLOAT16 ? fmax(size * 0x1p-11, 0x1p-25) : size * 0x1p-8;
    }
    return fabs(got - exact) <= error;
}

#endif
