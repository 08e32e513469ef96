/* A model's other loops. Each lane runs the same scalar program, and no loop has a scalar tail, so
 * a value's result does not depend on where it stands. */

INLINE void widen_values(const void *from, pd_dtype dtype, size_t count, float *out)
{
    const size_t whole = count / PD_LINE * PD_LINE;
    if (dtype == PD_FLOAT32) {
        for (size_t i = 0; i < whole / LANES; i++) {
            vf value = load_vector(from, PD_FLOAT32, i);
            IN_REGISTER(value);
            v_store(out + i * LANES, value);
        }
    } else if (dtype == PD_BFLOAT16) {
        for (size_t i = 0; i < whole / LANES; i++) {
            v_store(out + i * LANES, load_vector(from, PD_BFLOAT16, i));
        }
    } else {
        for (size_t i = 0; i < whole / LANES; i++) {
            v_store(out + i * LANES, load_vector(from, PD_FLOAT16, i));
        }
    }
    if (whole < count) {
        const size_t size = pd_dtype_size(dtype);
        char rest[PD_LINE * sizeof(float)] = {0};
        memcpy(rest, (const char *)from + whole * size, (count - whole) * size);
        for (size_t i = 0; i < LINE_VECTORS; i++) {
            v_store(out + whole + i * LANES, load_vector(rest, dtype, i));
        }
    }
}

KERNEL void widen(const void *from, pd_dtype dtype, size_t count, float *out)
{
    widen_values(from, dtype, count, out);
}

KERNEL void widen_each(const void **vectors, size_t count, pd_dtype dtype, size_t size, float *out)
{
    for (size_t i = 0; i < count; i++, out += pd_whole_lines(size)) {
        widen_values(vectors[i], dtype, size, out);
        vectors[i] = out;
    }
}

INLINE vu choose_bits(vi where, vu yes, vu no)
{
    return (vu)v_choose(where, (vf)yes, (vf)no);
}

INLINE v_halves to_halves(vf value, pd_dtype dtype)
{
    const vu bits = (vu)value;
    const vi nan = v_unordered(value, value);
    if (dtype == PD_BFLOAT16) {
        const vu rounded = (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
        return __builtin_convertvector(choose_bits(nan, (vu){0} + 0x7FC0U, rounded), v_halves);
    }
    const vu size = bits & 0x7FFFFFFFU;
    const vu normal = (size - 0x38000000U + 0xFFFU + (size >> 13 & 1U)) >> 13;
    /* Beside 1/2, the last bit of a float32 is worth the least float16. */
    const vu small = (vu)((vf)size + 0.5F) - 0x3F000000U;
    vu half = choose_bits((vi)size < 0x38800000, small, normal);
    half = choose_bits((vi)size >= 0x47800000, ((vu)nan & 0x200U) + 0x7C00U, half);
    return __builtin_convertvector(half | (bits >> 16 & 0x8000U), v_halves);
}

KERNEL void narrow(const float *from, size_t count, pd_dtype dtype, void *out)
{
    if (dtype == PD_FLOAT32) {
        memcpy(out, from, count * sizeof *from);
        return;
    }
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        const v_halves halves = to_halves(v_load(from + i), dtype);
        memcpy((char *)out + 2 * i, &halves, sizeof halves);
    }
    if (i < count) {
        const v_halves halves = to_halves(v_load(from + i), dtype);
        memcpy((char *)out + 2 * i, &halves, 2 * (count - i));
    }
}

/* e^x for x <= 0, within 3e-7 + 2e-7 |x| of it. It is 1 at 0, 0 below -69, and NaN for NaN. */
INLINE vf decay(vf x)
{
    const vf rounder = v_all(0x1.8p23F);
    const vf n = v_fma(x, v_all((float)LOG2_E), rounder);
    const vf power = near_power_of_two(v_fma(x, v_all((float)LOG2_E), rounder - n));
    return v_keep(~(x < -69.0F), power * (vf)(((vu)n << 23) + 0x3F800000U));
}

INLINE vf minus_size(vf x)
{
    return (vf)((vu)x | 0x80000000U);
}

KERNEL void gate(float *values, size_t count, float linear, float cubic)
{
    for (size_t i = 0; i < count; i += LANES) {
        const vf x = v_load(values + i);
        const vf t = x * v_fma(x * cubic, x, v_all(linear));
        const vf e = decay(minus_size(t));
        v_store(values + i, x * v_choose(t < 0.0F, e, v_all(1)) / (e + 1.0F));
    }
}

/* The normal distribution's tail is from formula 7.1.26 of Abramowitz and Stegun. */
KERNEL void gelu(float *values, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        const vf x = v_load(values + i);
        const vf t = 1.0F / v_fma(minus_size(x), v_all(-0.23164189F), v_all(1));
        vf series = v_fma(t, v_all(1.061405429F), v_all(-1.453152027F));
        series = v_fma(series, t, v_all(1.421413741F));
        series = v_fma(series, t, v_all(-0.284496736F));
        series = v_fma(series, t, v_all(0.254829592F));
        const vf tail = 0.5F * t * series * decay(-0.5F * x * x);
        v_store(values + i, x * v_choose(x < 0.0F, tail, 1.0F - tail));
    }
}

KERNEL void sigmoid(float *values, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        const vf x = v_load(values + i);
        const vf e = decay(minus_size(x));
        v_store(values + i, v_choose(x < 0.0F, e, v_all(1)) / (e + 1.0F));
    }
}

/* max(x, 0) + ln(1 + e), with e = e^-|x|. That logarithm is 2 atanh(z) for a z of 1/3 at most. */
KERNEL void softplus(float *values, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        const vf x = v_load(values + i);
        const vf e = decay(minus_size(x));
        const vf z = e / (e + 2.0F);
        const vf square = v_keep(z > 1e-6F, z) * z; /* or else it could be subnormal, and slow */
        vf series = v_all(2.0F / 13);
        UNROLL
        for (int power = 11; power > 0; power -= 2) {
            series = v_fma(series, square, v_all(2.0F / (float)power));
        }
        v_store(values + i, v_fma(series, z, v_keep(x > 0.0F, x)));
    }
}

/* cap * tanh(x / cap). Near 0, where 1 - e would cancel, the series takes over. */
INLINE vf capped(vf x, float cap)
{
    const vf t = x / cap;
    const vf square = t * t;
    const vf e = decay(minus_size(t + t));
    const vf far = (vf)((vu)((1.0F - e) / (1.0F + e)) | ((vu)t & 0x80000000U));
    vf series = v_fma(square, v_all(62.0F / 2835), v_all(-17.0F / 315));
    series = v_fma(v_fma(series, square, v_all(2.0F / 15)), square, v_all(-1.0F / 3));
    return v_choose(square < 0.0625F, v_fma(series * square, x, x), far * cap);
}

KERNEL void tanh_floats(float *values, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        v_store(values + i, capped(v_load(values + i), 1));
    }
}

/* Scores `keys` keys against `vectors` vectors of queries, from `lane` on. */
INLINE void score_tile(const pd_scores *job, size_t first, size_t keys, size_t lane, size_t vectors)
{
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const char *lines[8];
    vf sums[8][3] = {{{0}}};
    UNROLL
    for (size_t k = 0; k < keys; k++) {
        lines[k] = job->keys[pd_min_size(first + k, job->count - 1)];
    }
    const float *queries = job->queries + lane;
    NO_UNROLL
    for (size_t d = 0; d < job->depth; d++, queries += PD_QUERIES) {
        vf inputs[3];
        UNROLL
        for (size_t v = 0; v < vectors; v++) {
            inputs[v] = v_load(queries + v * LANES);
            IN_REGISTER(inputs[v]);
        }
        UNROLL
        for (size_t k = 0; k < keys; k++) {
            float value;
            memcpy(&value, lines[k] + d * sizeof value, sizeof value);
            vf key = v_all(value);
            IN_REGISTER(key);
            UNROLL
            for (size_t v = 0; v < vectors; v++) {
                sums[k][v] = v_fma(inputs[v], key, sums[k][v]);
                IN_REGISTER(sums[k][v]);
            }
        }
    }
    UNROLL
    for (size_t v = 0; v < vectors; v++) {
        const vi at = (vi)v_load(numbers) + (int32_t)(lane + v * LANES);
        const vi wanted = (at >= (int32_t)job->first) & (at < (int32_t)job->end);
        UNROLL
        for (size_t k = 0; k < keys; k++) {
            if (first + k < job->count) {
                float *out = job->out + (first + k) * PD_QUERIES + lane + v * LANES;
                v_store(out, v_choose(wanted, sums[k][v], v_load(out)));
            }
        }
    }
}

INLINE void score_lanes(const pd_scores *job, size_t keys, size_t lane, size_t vectors)
{
    for (size_t first = 0; first < job->count; first += keys) {
        score_tile(job, first, keys, lane, vectors);
    }
}

KERNEL void scores(const pd_scores *job)
{
    const size_t keys = REGISTERS == 32 ? 8 : 4;
    for (size_t lane = job->first / LANES * LANES; lane < job->end; lane += 3 * LANES) {
        if (job->end - lane > 2 * LANES) {
            score_lanes(job, keys, lane, 3);
        } else if (job->end - lane > LANES) {
            score_lanes(job, keys, lane, 2);
        } else {
            score_lanes(job, 8, lane, 1);
        }
    }
}

KERNEL void soften(float *values, size_t keys, size_t queries, float cap, pd_softmax *state)
{
    for (size_t lane = 0; lane < queries; lane += LANES) {
        float *const end = values + keys * PD_QUERIES + lane;
        for (float *at = values + lane; cap > 0 && at != end; at += PD_QUERIES) {
            const vf x = v_load(at);
            v_store(at, v_choose(x == -INFINITY, x, capped(x, cap)));
        }
        const vf before = v_load(state->top + lane);
        vf top = before;
        for (const float *at = values + lane; at != end; at += PD_QUERIES) {
            top = v_max(v_load(at), top);
        }
        const vf shrink = decay(before - top);
        vf total = {0};
        for (float *at = values + lane; at != end; at += PD_QUERIES) {
            const vf weight = decay(v_load(at) - top);
            v_store(at, weight);
            total += weight;
        }
        v_store(state->top + lane, top);
        v_store(state->shrink + lane, shrink);
        v_store(state->total + lane, v_fma(v_load(state->total + lane), shrink, total));
    }
}
