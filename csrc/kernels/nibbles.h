/* Kernels on weights that are rounded to four bits. kernels.h states their layout. */

/* Adding this to a small number leaves the nearest integer in the low bits. */
#define ROUNDER 0x1.8p23F

INLINE vf v_min(vf a, vf b)
{
    return -v_max(-a, -b);
}

/* 1 / x, or 0 where that would be huge or NaN. */
INLINE vf inverse_or_zero(vf x)
{
    return v_keep(v_size(x) > 1e-30F, 1.0F / x);
}

INLINE vf v_gather(const float *from, size_t stride)
{
    vf value = {0};
    UNROLL
    for (size_t i = 0; i < LANES; i++) {
        value[i] = from[i * stride];
    }
    return value;
}

/* The weight of the largest size becomes -8. The step is then fitted again, by least squares. */
KERNEL void to_nibbles(const float *weights, size_t output_stride, size_t input_stride,
                       pd_nibbles out)
{
    for (size_t lane = 0; lane < PD_LINE; lane += LANES) {
        vf values[PD_GROUP];
        vf highest = {0};
        vf deepest = {0};
        for (size_t k = 0; k < PD_GROUP; k++) {
            values[k] = v_gather(weights + lane * output_stride + k * input_stride, output_stride);
            highest = v_max(values[k], highest);
            deepest = v_max(-values[k], deepest);
        }
        const vf inverse = -8.0F * inverse_or_zero(v_choose(highest > deepest, highest, -deepest));
        vf along = {0};
        vf squares = {0};
        for (size_t word = 0; word < PD_PLANES; word++) {
            vu packed = {0};
            UNROLL
            for (size_t i = 0; i < 8; i++) {
                const vf value = values[8 * word + i];
                const vf shifted = v_min(value * inverse, v_all(7)) + (ROUNDER + 8);
                const vf level = shifted - (ROUNDER + 8);
                packed |= ((vu)shifted & 15U) << (i % 4 * 8 + i / 4 * 4);
                along = v_fma(level, value, along);
                squares = v_fma(level, level, squares);
            }
            v_store(out.words + word * out.plane + lane, (vf)packed);
        }
        const v_halves steps = to_halves(along / v_max(squares, v_all(1)), PD_BFLOAT16);
        memcpy(out.steps + lane, &steps, sizeof steps);
    }
}

KERNEL void to_groups(const float *values, size_t groups, pd_bytes *out)
{
    for (; groups; groups--, values += PD_GROUP, out++) {
        vf peaks = {0};
        vi is_nan = {0};
        UNROLL
        for (size_t i = 0; i < PD_GROUP; i += LANES) {
            const vf value = v_load(values + i);
            peaks = v_max(v_size(value), peaks);
            is_nan |= v_unordered(value, value);
        }
        const bool has_nan = v_at_least(v_keep(is_nan, v_all(1)), v_all(1));
        out->step = has_nan ? NAN : largest_lane(peaks) / 127;
        const vf inverse = inverse_or_zero(v_all(out->step));
        int32_t levels[PD_GROUP];
        UNROLL
        for (size_t i = 0; i < PD_GROUP; i += LANES) {
            const vf shifted = v_fma(v_load(values + i), inverse, v_all(ROUNDER));
            v_store(levels + i, (vf)((vi)((vu)shifted << 24) >> 24));
        }
        int32_t sum = 0;
        for (size_t i = 0; i < PD_GROUP; i++) {
            out->levels[i] = (int8_t)levels[i];
            sum += levels[i];
        }
        out->offset = 8 * sum;
    }
}

/* Half of a group's 32 products are summed in 16 bits, where they reach 16 * 15 * 128 at most. */
KERNEL void nibble_dots(pd_nibbles weights, const pd_bytes *x, size_t groups, float *out)
{
    vf sums[LINE_VECTORS];
    UNROLL
    for (size_t v = 0; v < LINE_VECTORS; v++) {
        sums[v] = v_load(out + v * LANES);
    }
    NO_UNROLL
    for (; groups; groups--, weights.words += PD_LINE, weights.steps += PD_LINE, x++) {
        v_shorts halves[LINE_VECTORS] = {{0}};
        UNROLL
        for (size_t word = 0; word < PD_PLANES; word++) {
            const vu low = v_all_words(x->levels + 8 * word);
            const vu high = v_all_words(x->levels + 8 * word + 4);
            UNROLL
            for (size_t v = 0; v < LINE_VECTORS; v++) {
                vu packed = (vu)v_load(weights.words + word * weights.plane + v * LANES);
                IN_REGISTER(packed);
                halves[v] += (v_shorts)v_multiply_bytes(packed & 0x0F0F0F0FU, low);
                halves[v] += (v_shorts)v_multiply_bytes(packed >> 4 & 0x0F0F0F0FU, high);
                IN_REGISTER(halves[v]);
            }
        }
        UNROLL
        for (size_t v = 0; v < LINE_VECTORS; v++) {
            const vi dot = (vi)v_multiply_pairs((vu){0} + 0x10001U, (vu)halves[v]) - x->offset;
            const vf step = v_from_bfloat(weights.steps + v * LANES) * x->step;
            sums[v] = v_fma(__builtin_convertvector(dot, vf), step, sums[v]);
        }
    }
    UNROLL
    for (size_t v = 0; v < LINE_VECTORS; v++) {
        v_store(out + v * LANES, sums[v]);
    }
}
