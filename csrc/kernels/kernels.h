/* The vector loops, as one table of functions per instruction set.
 *
 * A block is 64 consecutive tokens. Every `count` of floats below is a multiple of 64, and no
 * pointer needs to be aligned. */
#ifndef PD_KERNELS_H
#define PD_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/philox.h"

#define LOG2_E 1.4426950408889634

#define PD_BLOCK ((size_t)64)
/* The most blocks that one call of a summing kernel takes: 8 KiB, well inside the L1 cache. */
#define PD_TILE_BLOCKS ((size_t)32)
#define PD_TILE (PD_TILE_BLOCKS * PD_BLOCK)

/* Relative error of a sum from `mass`: 2e-7 from the polynomial, 8e-6 from three roundings of an
 * exponent of up to 64, and 1.6e-5 from up to 272 additions. */
#define PD_MASS_ERROR 3e-5
#define PD_ROUGHNESS 1.0616
/* How far a value from `bounds` may fall short of a true upper bound. */
#define PD_BOUND_ERROR 1e-3

typedef enum {
    PD_FLOAT32,
    PD_FLOAT16,
    PD_BFLOAT16,
    PD_FLOAT64
} pd_dtype;

/* Maps a value x >= floor to the log-weight (x - top) * scale. Lower values weigh nothing. */
typedef struct {
    float top;
    float floor;
    double scale;
} pd_curve;

typedef struct {
    double total; /* sum of the weights */
    double above; /* of those whose value is at least the pivot */
} pd_mass;

typedef struct {
    double total;    /* sum of the weights w */
    double weighted; /* sum of w ln w */
    size_t count;    /* of the values from the floor up */
} pd_moments;

typedef struct {
    const char *name;

    /* Writes each block's maximum, and returns whether a NaN was met. `allowed` is NULL or one word
     * a block; a block with no allowed token is not read. Not for PD_FLOAT64, like `load`. */
    bool (*scan)(const void *logits, pd_dtype dtype, size_t blocks, const uint64_t *allowed,
                 float *maxima);
    /* One block as float32, with -inf where `allowed` has a zero. */
    void (*load)(const void *logits, pd_dtype dtype, uint64_t allowed, float *out);
    /* out = (x - top) * scale - offset, rounded after each operation. May work in place. */
    void (*shift)(const float *values, size_t count, float top, float scale, float offset,
                  float *out);

    float (*max)(const float *values, size_t count);
    /* Bit i says that block[i] >= low. */
    uint64_t (*at_least)(const float *block, float low);
    size_t (*count)(const float *values, size_t count, float low);
    /* Writes, in order, the indices of the values in [low, high], and returns how many. */
    size_t (*select)(const float *values, size_t count, float low, float high, int32_t *out);

    /* out[j] = word(lane, first + j), where `first` is a multiple of 64. */
    void (*words)(const pd_noise *noise, uint32_t lane, size_t first, size_t count, uint32_t *out);
    /* An upper bound on log2(weight / (least + word / 2^32)), or -inf below the floor. */
    void (*bounds)(const float *values, const uint32_t *words, size_t count, pd_curve curve,
                   float least, float *out);

    /* In float32, for curves that pd_curve_fits_float accepts. Weights under 2^-64 count as 0. */
    pd_mass (*mass)(const float *const *blocks, size_t count, pd_curve curve, float pivot);
    /* The same with half the work: each weight is too large by a factor of up to PD_ROUGHNESS. */
    pd_mass (*rough_mass)(const float *const *blocks, size_t count, pd_curve curve, float pivot);
    /* The weights that `mass` adds up, each within 3e-7 + 2e-7 * |ln w| of the truth. */
    void (*exp)(const float *values, size_t count, pd_curve curve, float *out);

    /* In float64: each weight is within 2e-14 + 4e-16 * |ln w|. Those under e^-700 count as 0. */
    pd_moments (*moments)(const float *const *blocks, size_t count, pd_curve curve);
    void (*weights)(const float *values, size_t count, pd_curve curve, double *out);
    /* In float64: the sum of x - top, as `total`, and of its square, as `weighted`. */
    pd_moments (*spread)(const float *const *blocks, size_t count, pd_curve curve);
} pd_kernels;

static inline bool pd_curve_fits_float(pd_curve curve)
{
    return curve.scale >= 1e-30 && curve.scale <= 1e30;
}

static inline size_t pd_dtype_size(pd_dtype dtype)
{
    return dtype == PD_FLOAT64 ? 8 : dtype == PD_FLOAT32 ? 4 : 2;
}

static inline size_t pd_min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t pd_round_up(size_t count)
{
    return (count + PD_BLOCK - 1) / PD_BLOCK * PD_BLOCK;
}

/* The tables that this CPU can run, fastest first; NULL past the last. */
const pd_kernels *pd_kernels_available(size_t index);

extern const pd_kernels pd_kernels_portable, pd_kernels_avx2, pd_kernels_avx512, pd_kernels_neon;

#endif
