/* Exponentials of values below a row's top, in float32. kernels.h states the error bounds.
 *
 * They use e^t = 2^n * e^r, with n the integer nearest t / ln 2. Adding 1.5 * 2^mantissa
 * rounds to n and leaves it in the low bits, from where a shift moves it into the exponent. */
#include <float.h>

typedef struct {
    vf top, floor, scale;
} float_curve;

INLINE float_curve in_floats(pd_curve curve)
{
    double scale = curve.scale * LOG2_E;
    double lowest = curve.top - 64 / scale;
    float floor = lowest > curve.floor ? (float)lowest : curve.floor;
    /* Rounded down at a large top, the floor could let in a value whose exponent is out of range.
     */
    floor = floor < lowest ? nextafterf(floor, INFINITY) : floor;
    return (float_curve){v_all(curve.top), v_all(floor), v_all((float)scale)};
}

/* Minimax fit of 2^r on [-1/2, 1/2] that is exactly 1 at 0, highest power first. */
static const float power_terms[] = {1.326472721e-03F, 9.671512813e-03F, 5.550733745e-02F,
                                    2.402224208e-01F, 6.931469776e-01F, 1};

INLINE vf near_power_of_two(vf r)
{
    vf p = v_all(power_terms[0]);
    UNROLL
    for (size_t i = 1; i < 6; i++) {
        p = v_fma(p, r, v_all(power_terms[i]));
    }
    return p;
}

/* So many vectors go through a polynomial in step, which hides its latency. */
#define IN_STEP ((size_t)4)

INLINE vf multiply_add(vf a, vf b, vf c, bool steady)
{
    if (steady) {
        return V_FUSED(a, b, c);
    }
    return v_fma(a, b, c);
}

/* 2^(drop * scale), which must be a normal float. If `steady`, every instruction set gives the same
 * bits. */
INLINE void powers_of_two(const vf drop[IN_STEP], vf scale, bool steady, vf p[IN_STEP])
{
    const vf rounder = v_all(0x1.8p23F);
    vf n[IN_STEP];
    vf r[IN_STEP];
    UNROLL
    for (size_t v = 0; v < IN_STEP; v++) {
        n[v] = multiply_add(drop[v], scale, rounder, steady);
        r[v] = multiply_add(drop[v], scale, rounder - n[v], steady);
        p[v] = v_all(power_terms[0]);
    }
    UNROLL
    for (size_t term = 1; term < 6; term++) {
        UNROLL
        for (size_t v = 0; v < IN_STEP; v++) {
            p[v] = multiply_add(p[v], r[v], v_all(power_terms[term]), steady);
            IN_REGISTER(p[v]);
        }
    }
    UNROLL
    for (size_t v = 0; v < IN_STEP; v++) {
        p[v] = (vf)((vu)p[v] + ((vu)n[v] << 23));
    }
}

INLINE void float_weights(const float *from, const float_curve *curve, vf out[IN_STEP])
{
    vf drop[IN_STEP];
    UNROLL
    for (size_t v = 0; v < IN_STEP; v++) {
        drop[v] = v_load(from + v * LANES) - curve->top;
    }
    powers_of_two(drop, curve->scale, false, out);
    UNROLL
    for (size_t v = 0; v < IN_STEP; v++) {
        out[v] = v_keep(v_load(from + v * LANES) >= curve->floor, out[v]);
    }
}

/* Schraudolph's trick: written into a float's bits, t gives 2^n * (1 + f) for 2^(n + f). */
INLINE vf rough_weight(vf x, const float_curve *curve)
{
    vf bits = v_fma(x - curve->top, curve->scale * 0x1p23F, v_all(127 * 0x1p23F));
    return (vf) __builtin_convertvector(v_keep(x >= curve->floor, bits), vi);
}

INLINE void weigh(const float *from, const float_curve *curve, bool rough, vf out[IN_STEP])
{
    if (!rough) {
        float_weights(from, curve, out);
        return;
    }
    UNROLL
    for (size_t v = 0; v < IN_STEP; v++) {
        out[v] = rough_weight(v_load(from + v * LANES), curve);
    }
}

INLINE pd_mass add_weights(const float *const *blocks, size_t count, pd_curve curve, float pivot,
                           bool rough)
{
    const float_curve floats = in_floats(curve);
    vf total = {0};
    vf above = {0};
    for (size_t b = 0; b < count; b++) {
        vf block_total = {0};
        vf block_above = {0};
        UNROLL
        for (size_t i = 0; i < PD_BLOCK; i += IN_STEP * LANES) {
            vf found[IN_STEP];
            weigh(blocks[b] + i, &floats, rough, found);
            UNROLL
            for (size_t v = 0; v < IN_STEP; v++) {
                block_total += found[v];
                block_above += v_keep(v_load(blocks[b] + i + v * LANES) >= pivot, found[v]);
            }
        }
        total += block_total;
        above += block_above;
    }
    pd_mass sum = {0, 0};
    for (size_t i = 0; i < LANES; i++) {
        sum.total += total[i];
        sum.above += above[i];
    }
    return sum;
}

KERNEL pd_mass mass(const float *const *blocks, size_t count, pd_curve curve, float pivot)
{
    return add_weights(blocks, count, curve, pivot, false);
}

KERNEL pd_mass rough_mass(const float *const *blocks, size_t count, pd_curve curve, float pivot)
{
    return add_weights(blocks, count, curve, pivot, true);
}

KERNEL pd_sides sides(const float *const *upper, const float *const *lower, size_t count,
                      pd_curve curve, float pivot)
{
    const float_curve floats = in_floats(curve);
    vf sums[4] = {{0}};
    for (size_t b = 0; b < count; b++) {
        vf block[4] = {{0}};
        float lows[PD_BLOCK];
        vf weights[2][PD_BLOCK / LANES];
        for (size_t i = 0; i < PD_BLOCK; i += LANES) {
            v_store(lows + i, -v_max(-v_load(upper[b] + i), -v_load(lower[b] + i)));
        }
        for (size_t i = 0; i < PD_BLOCK; i += IN_STEP * LANES) {
            float_weights(upper[b] + i, &floats, weights[0] + i / LANES);
            float_weights(lows + i, &floats, weights[1] + i / LANES);
        }
        for (size_t i = 0; i < PD_BLOCK; i += LANES) {
            const vf high = v_load(upper[b] + i);
            const vf low = v_load(lows + i);
            const vf most = weights[0][i / LANES];
            const vf least = weights[1][i / LANES];
            block[0] += v_keep(low > pivot, least);
            block[1] += v_keep(high >= pivot, most);
            block[2] += v_keep(high < pivot, least);
            block[3] += v_keep(low <= pivot, most);
        }
        UNROLL
        for (size_t side = 0; side < 4; side++) {
            sums[side] += block[side];
        }
    }
    pd_sides sum = {0, 0, 0, 0};
    for (size_t i = 0; i < LANES; i++) {
        sum.least_above += sums[0][i];
        sum.most_above += sums[1][i];
        sum.least_below += sums[2][i];
        sum.most_below += sums[3][i];
    }
    return sum;
}

INLINE pd_powers add_powers(const float *const *blocks, size_t count, pd_curve curve, bool rough)
{
    /* The square of a weight under 2^-62 could be subnormal, which is slow and adds nothing. */
    const double lowest = curve.top - 62 / (curve.scale * LOG2_E);
    curve.floor = lowest > curve.floor ? (float)lowest : curve.floor;
    const float_curve floats = in_floats(curve);
    vf total = {0};
    vf squares = {0};
    for (size_t b = 0; b < count; b++) {
        vf block_total = {0};
        vf block_squares = {0};
        UNROLL
        for (size_t i = 0; i < PD_BLOCK; i += IN_STEP * LANES) {
            vf found[IN_STEP];
            weigh(blocks[b] + i, &floats, rough, found);
            UNROLL
            for (size_t v = 0; v < IN_STEP; v++) {
                block_total += found[v];
                block_squares = v_fma(found[v], found[v], block_squares);
            }
        }
        total += block_total;
        squares += block_squares;
    }
    pd_powers sum = {0, 0};
    for (size_t i = 0; i < LANES; i++) {
        sum.total += total[i];
        sum.squares += squares[i];
    }
    return sum;
}

KERNEL pd_powers powers(const float *const *blocks, size_t count, pd_curve curve)
{
    return add_powers(blocks, count, curve, false);
}

KERNEL pd_powers rough_powers(const float *const *blocks, size_t count, pd_curve curve)
{
    return add_powers(blocks, count, curve, true);
}

/* Each place in a line has its own sum, whatever the width of a vector. */
KERNEL double steady_mass(const float *values, size_t count, float top)
{
    vf totals[LINE_VECTORS] = {{0}};
    for (size_t first = 0; first < count; first += IN_STEP * LANES) {
        vf drop[IN_STEP];
        vf found[IN_STEP];
        UNROLL
        for (size_t v = 0; v < IN_STEP; v++) {
            drop[v] = v_max(v_load(values + first + v * LANES) - top, v_all(-60));
        }
        powers_of_two(drop, v_all((float)LOG2_E), true, found);
        UNROLL
        for (size_t v = 0; v < IN_STEP; v++) {
            totals[v % LINE_VECTORS] += found[v];
        }
    }
    double total = 0;
    for (size_t i = 0; i < PD_LINE; i++) {
        total += totals[i / LANES][i % LANES];
    }
    return total;
}

KERNEL void exp_floats(const float *values, size_t count, pd_curve curve, float *out)
{
    const float_curve floats = in_floats(curve);
    for (size_t first = 0; first < count; first += IN_STEP * LANES) {
        vf found[IN_STEP];
        float_weights(values + first, &floats, found);
        UNROLL
        for (size_t v = 0; v < IN_STEP; v++) {
            v_store(out + first + v * LANES, found[v]);
        }
    }
}

INLINE pd_moments add_near(const float *const *blocks, size_t count, pd_curve curve, bool floored)
{
    const vf scale = v_all((float)(curve.scale * LOG2_E));
    const vf furthest = -64 / scale;
    vf total = {0};
    vf weighted = {0};
    for (size_t b = 0; b < count; b++) {
        for (const float *at = blocks[b]; at < blocks[b] + PD_BLOCK; at += IN_STEP * LANES) {
            vf drop[IN_STEP];
            vf found[IN_STEP];
            UNROLL
            for (size_t v = 0; v < IN_STEP; v++) {
                const vf x = v_load(at + v * LANES);
                drop[v] = v_max(x - curve.top, furthest);
                drop[v] = floored ? v_choose(x >= curve.floor, drop[v], furthest) : drop[v];
            }
            powers_of_two(drop, scale, false, found);
            _Static_assert(IN_STEP == 4, "these sums, which are quicker as trees, have four terms");
            total += (found[0] + found[1]) + (found[2] + found[3]);
            weighted += v_fma(found[0], drop[0], found[1] * drop[1]) +
                        v_fma(found[2], drop[2], found[3] * drop[3]);
        }
    }
    pd_moments sum = {0, 0, 0};
    for (size_t i = 0; i < LANES; i++) {
        sum.total += total[i];
        sum.weighted += weighted[i] * curve.scale;
    }
    return sum;
}

KERNEL pd_moments near_moments(const float *const *blocks, size_t count, pd_curve curve)
{
    return curve.floor > -FLT_MAX ? add_near(blocks, count, curve, true)
                                  : add_near(blocks, count, curve, false);
}
