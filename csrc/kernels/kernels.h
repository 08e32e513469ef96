/* The vector loops, as one table of functions per instruction set.
 *
 * A block is 64 consecutive tokens. In the kernels for logits, every `count` of floats is a
 * multiple of 64. No pointer needs to be aligned. */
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
/* More than the sum of |w ln w| over the longest row of weights of 2^-64. */
#define PD_DROPPED 1e-10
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

/* Bounds on the mass on each side of a pivot, from bounds on the values. A token that could be on
 * either side, or tie, counts in both `most` sums and in neither `least`. */
typedef struct {
    double least_above, most_above, least_below, most_below;
} pd_sides;

typedef struct {
    double total, squares; /* the sums of the weights and of their squares */
} pd_powers;

typedef struct {
    double total;    /* sum of the weights w */
    double weighted; /* sum of w ln w */
    size_t count;    /* of the values from the floor up */
} pd_moments;

/* c and u are (x - top) - offset: of a row's own logits, and of its negative ones. */
typedef struct {
    float top, offset, floor, negative_top, negative_offset, scale;
} pd_guidance;

/* The kernels for a model work on whole lines of this many values. */
#define PD_LINE ((size_t)16)
#define PD_PANEL ((size_t)4)
#define PD_DOT_STEP ((size_t)32)
#define PD_QUERIES ((size_t)48)

/* out[r][o] += the dot product of row r of x and row o of the weights. */
typedef struct {
    float *packed; /* x as `pack` leaves it, in rows * depth floats at most */
    pd_dtype x_dtype;
    size_t rows, depth; /* `depth` is a multiple of PD_DOT_STEP */
    const char *weights;
    pd_dtype dtype;
    size_t outputs, stride; /* a multiple of PD_PANEL, and the bytes between their rows */
    float *out;
    size_t out_stride;
    const char *ahead; /* the next call's weights, which are only prefetched */
} pd_dots;

/* out[r][:] += x[r * x_stride + k * x_step] * lines[k][:], for each k below `depth` in turn. */
typedef struct {
    const float *x;
    size_t rows, x_stride, x_step, depth;
    const void *const *lines; /* float32 */
    size_t width;             /* in whole lines */
    float *out;
    size_t out_stride;
    /* What the next call reads, which is only prefetched: so many lines of so many bytes. */
    const char *ahead;
    size_t ahead_lines, ahead_bytes, ahead_stride;
    /* Or else, if it is not 0, the bytes from each line here to one of the next call. */
    size_t follows;
} pd_mix;

/* out[k][q] = the sum of keys[k][d] * queries[d][q] over each d in turn, for q in [first, end).
 * The rows of `queries` and `out` hold PD_QUERIES floats. */
typedef struct {
    const float *queries;
    size_t first, end, depth;
    const void *const *keys; /* float32 */
    size_t count;
    float *out;
} pd_scores;

/* A line of tokens in a sketch. model/sketch.h defines w, dw and W. Word k of token t is
 * words[k * PD_LINE + t], and each of its bytes holds a column's w' / step + 128. */
typedef struct {
    float step[PD_LINE];
    float loss[PD_LINE], size[PD_LINE], norm[PD_LINE]; /* at least |dw|, |w| and |W| */
    float rest[PD_LINE];                               /* the error that the bias brings */
    uint32_t words[];
} pd_sheet;

static inline size_t pd_column_of(size_t word, size_t byte)
{
    return word / PD_LINE * PD_BLOCK + byte * PD_LINE + word % PD_LINE;
}

/* Rounds (values - mean) * scales to one token's words. `depth` is in whole blocks. */
typedef struct {
    const float *values, *mean, *scales;
    size_t depth;
    uint32_t *words;
} pd_rounding;

/* As in a sheet, but the lengths are float32 sums with nothing added. */
typedef struct {
    float step, loss, size, norm;
} pd_rounded;

/* A hidden state, rounded for a sketch. For each word, `values` holds h' / step in the columns of
 * bytes 0, 2, 1 and 3. */
typedef struct {
    const int16_t *values;
    uint32_t offset; /* 128 times their sum */
    float step, shift;
    float by_loss, by_size, by_norm, rest; /* what each part of a sheet adds to the error */
} pd_state;

/* Bounds on a sheet's logits for each state. The states' values follow each other. */
typedef struct {
    const pd_sheet *sheet;
    size_t ahead; /* the bytes to the next sheet, which is only prefetched */
    size_t depth; /* in whole blocks */
    const float *centre;
    const pd_state *states;
    size_t rows;
    float *upper, *lower;
    size_t stride;
} pd_estimates;

/* Weights that are rounded to four bits share a step in groups of this many inputs. */
#define PD_GROUP ((size_t)32)

/* Groups of inputs, one after the other, for a line of outputs. A weight is its output's step times
 * a level from -8 to 7. Each group has a line of steps, and a line of words in each of four planes,
 * since memory is faster on several streams than on one. In plane k, byte i of a word holds 8 more
 * than the level of input 8k + i in its low half, and of input 8k + 4 + i in its high half. */
#define PD_PLANES (PD_GROUP / 8)
typedef struct {
    uint32_t *words;
    size_t plane;    /* the words from one plane to the next */
    uint16_t *steps; /* bfloat16 */
} pd_nibbles;

/* One group of a product's input. A value is the step times a level from -127 to 127. */
typedef struct {
    int8_t levels[PD_GROUP];
    float step;
    int32_t offset; /* 8 times the sum of the levels */
} pd_bytes;

/* For each query, its best score so far, and the sum of e^(score - top). */
typedef struct {
    float top[PD_QUERIES], total[PD_QUERIES];
    float shrink[PD_QUERIES]; /* what the last rise of `top` did to earlier weights */
} pd_softmax;

/* out[t] = bias + the sum of weights[k] * inputs[t + k] over each tap k in turn. Each of these is a
 * row of `width` floats, in whole lines. */
typedef struct {
    const float *inputs, *weights, *bias;
    size_t tokens, taps, width;
    float *out;
} pd_taps;

/* A recurrence works on so many columns of a state at a time. */
#define PD_STRIP ((size_t)32)

/* Takes a state S of `depth` rows through one token or more. For each in turn,
 *
 *   update = gain * (value - decay * key S), or gain * value unless it `corrects`,
 *   S = decay * S + outer(key, update), and out = query S.
 *
 * The strides are in floats, from one row or token to the next. */
typedef struct {
    const float *from;
    float *to;   /* may be `from` */
    float *room; /* for depth * PD_STRIP floats; may be both of those */
    size_t from_stride, to_stride, depth, tokens;
    const float *queries, *keys;
    size_t key_stride;
    const float *values;
    float *out;
    size_t value_stride;
    const float *decays, *gains;
    bool corrects;
    const float *ahead; /* NULL, or another strip, which is only prefetched */
    size_t ahead_stride;
} pd_strip;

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
    /* out = scale * (c - u) + u, rounded after each operation. Where u is -inf or the scale 1, that
     * is its limit. It is -inf under the floor, from which up c must be finite. May work in place.
     */
    void (*guide)(const float *own, const float *negative, size_t count, pd_guidance how,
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
    /* As `mass`, for values between `lower` and `upper`. A lower bound above the upper one counts
     * as that. */
    pd_sides (*sides)(const float *const *upper, const float *const *lower, size_t count,
                      pd_curve curve, float pivot);
    /* `total` is within PD_MASS_ERROR, and `squares` within twice that. */
    pd_powers (*powers)(const float *const *blocks, size_t count, pd_curve curve);
    /* The same of the weights of `rough_mass`. */
    pd_powers (*rough_powers)(const float *const *blocks, size_t count, pd_curve curve);
    /* Both sums are within PD_MASS_ERROR. A weight under 2^-64, or under the floor, counts as
     * 2^-64. It leaves `count` at 0. */
    pd_moments (*near_moments)(const float *const *blocks, size_t count, pd_curve curve);
    /* The sum of e^(x - top) over up to a tile, within PD_MASS_ERROR, and with the same bits on
     * every instruction set. A term under e^-60 counts as that. */
    double (*steady_mass)(const float *values, size_t count, float top);
    /* The weights that `mass` adds up, each within 3e-7 + 2e-7 * |ln w| of the truth. */
    void (*exp)(const float *values, size_t count, pd_curve curve, float *out);

    /* In float64: each weight is within 2e-14 + 4e-16 * |ln w|. Those under e^-700 count as 0. */
    pd_moments (*moments)(const float *const *blocks, size_t count, pd_curve curve);
    double (*total)(const float *const *blocks, size_t count, pd_curve curve);
    void (*weights)(const float *values, size_t count, pd_curve curve, double *out);
    /* In float64: the sum of x - top, as `total`, and of its square, as `weighted`. */
    pd_moments (*spread)(const float *const *blocks, size_t count, pd_curve curve);

    /* Exact. Any `count` will do, and zeros fill the last line. */
    void (*widen)(const void *from, pd_dtype dtype, size_t count, float *out);
    /* Widens vectors of `size` values to `out`, each in whole lines, and points to the copies. */
    void (*widen_each)(const void **vectors, size_t count, pd_dtype dtype, size_t size, float *out);
    /* Rounds to the nearest, and a tie to even. Writes `count` values, but reads whole lines. */
    void (*narrow)(const float *from, size_t count, pd_dtype dtype, void *out);
    /* Lays out the rows of x, which have so many columns each, for `dots`. Zeros fill the rest. */
    void (*pack)(const pd_dots *job, const void *x, size_t depth);
    /* The order of these three sums depends on `depth`, the dtypes and the instruction set alone.
     * Each is within (depth + 4) * 2^-24 of the sum of its terms' sizes, counting what it adds to.
     * For `dots`, which sums in four lanes or more, (depth / 4 + 8) * 2^-24 will do. In
     * avx512_bf16, `dots` of two bfloat16 arrays takes any value or sum under 2^-126 for 0. */
    void (*dots)(const pd_dots *job);
    void (*mix)(const pd_mix *job);
    void (*scores)(const pd_scores *job);
    pd_rounded (*to_bytes)(const pd_rounding *job);
    void (*estimate)(const pd_estimates *job);
    /* Rounds weights[o * output_stride + k * input_stride], for a line of o and a group of k. In
     * root mean square, a group's error is under 0.13 of its largest weight, or under 2e-30. */
    void (*to_nibbles)(const float *weights, size_t output_stride, size_t input_stride,
                       pd_nibbles out);
    /* Each value is within 0.501 steps, or 2e-28, of the truth. If a value is not finite, neither
     * is its group's step. */
    void (*to_groups)(const float *values, size_t groups, pd_bytes *out);
    /* Adds the dot products of so many groups to a line of outputs, within (groups + 2) * 2^-24 of
     * the sum of their terms' sizes. */
    void (*nibble_dots)(pd_nibbles weights, const pd_bytes *x, size_t groups, float *out);
    /* x / (1 + e^-t) in place, with t = linear * x + cubic * x^3, up to the end of a line. With
     * factors of one sign, and short of underflow, its relative error is under 6e-7 + 4e-7 * |t|.
     * It is 0 where t < -69. */
    void (*gate)(float *values, size_t count, float linear, float cubic);
    /* The exact GELU, x P(N(0, 1) < x), in place and up to the end of a line, within 4e-7 |x|. */
    void (*gelu)(float *values, size_t count);
    /* 1 / (1 + e^-x) and ln(1 + e^x), in place and up to the end of a line. Their relative error is
     * under 8e-7 + 2e-7 * |x|, and they are 0 where x < -69. */
    void (*sigmoid)(float *values, size_t count);
    void (*softplus)(float *values, size_t count);
    /* In place and up to the end of a line, with a relative error under 2e-6. */
    void (*tanh)(float *values, size_t count);
    /* Takes scores, laid out as `scores` writes them, into a running softmax, and leaves
     * e^(score - top) in their place. A score of -inf changes no bit of the state. With a `cap`
     * above 0, a score is first cap * tanh(score / cap), with a relative error under 2e-6. */
    void (*soften)(float *values, size_t keys, size_t queries, float cap, pd_softmax *state);
    /* Within (taps + 1) * 2^-24 of the sum of its terms' sizes. */
    void (*convolve)(const pd_taps *job);
    /* Two calls give the bits of one. A token's sums go through the rows in turn, so each is within
     * (depth + 1) * 2^-24 of the sum of its terms' sizes. */
    void (*recur)(const pd_strip *job);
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

static inline size_t pd_max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* How many parts of this size it takes to hold `count`. */
static inline size_t pd_parts(size_t count, size_t size)
{
    return (count + size - 1) / size;
}

static inline size_t pd_whole_lines(size_t count)
{
    return pd_parts(count, PD_LINE) * PD_LINE;
}

/* The tables that this CPU can run, fastest first; NULL past the last. */
const pd_kernels *pd_kernels_available(size_t index);

extern const pd_kernels pd_kernels_portable, pd_kernels_avx2, pd_kernels_avx512,
    pd_kernels_avx512_bf16, pd_kernels_neon;

#endif
