/* A model's kernels keep what kernels.h states, and so do the jobs that are made of them. */
#include <float.h>

#include "trials.h"
#include "values.h"

#define UNTOUCHED 12345.0F
#define KEYS ((size_t)64)

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static bool is_same(float a, float b)
{
    return isnan(a) ? isnan(b) : bits_of(a) == bits_of(b);
}

static void set_all(float *values, size_t count, float value)
{
    for (size_t i = 0; i < count; i++) {
        values[i] = value;
    }
}

static float value_of(uint32_t bits, pd_dtype dtype)
{
    return value_at((const char *)&bits, dtype, 0);
}

static bool widen_is_exact_and_fills_the_last_line(const pd_kernels *kernels)
{
    uint64_t state = 1;
    for (size_t d = 0; d < LENGTH(dtypes); d++) {
        for (size_t first = 0, count = 1; first < 65536; first += count, count = count % 49 + 1) {
            char from[1 + 49 * sizeof(float)];
            float out[5 * PD_LINE];
            for (size_t i = 0; i < count; i++) {
                const uint32_t bits = d ? (uint32_t)(first + i) : random_word(&state);
                set_bits(from + 1, dtypes[d], i, bits);
            }
            set_all(out, LENGTH(out), UNTOUCHED);
            kernels->widen(from + 1, dtypes[d], count, out);
            for (size_t i = 0; i < LENGTH(out); i++) {
                const float rest = i < pd_whole_lines(count) ? 0 : UNTOUCHED;
                CHECK(is_same(out[i], i < count ? value_at(from + 1, dtypes[d], i) : rest),
                      "dtype %zu, value %zu + %zu: %a", d, first, i, out[i]);
            }
        }
    }
    return true;
}

/* Tries each finite value, the tie with the next, and the floats on both sides of that tie. */
static bool narrow_rounds_to_the_nearest_and_ties_to_even(const pd_kernels *kernels)
{
    for (size_t d = 1; d < LENGTH(dtypes); d++) {
        const uint32_t infinity = dtypes[d] == PD_FLOAT16 ? 0x7C00 : 0x7F80;
        for (uint32_t low = 0; low < infinity; low++) {
            const double value = value_of(low, dtypes[d]);
            const double gap = low + 1 < infinity ? value_of(low + 1, dtypes[d]) - value
                                                  : value - value_of(low - 1, dtypes[d]);
            const float tie = (float)(value + gap / 2);
            const float sizes[] = {(float)value, nextafterf(tie, 0), tie,
                                   nextafterf(tie, INFINITY)};
            const uint32_t expected[] = {low, low, low + low % 2, low + 1};
            float from[PD_LINE];
            uint16_t out[PD_LINE];
            for (size_t i = 0; i < PD_LINE; i++) {
                from[i] = i & 4 ? -sizes[i % 4] : sizes[i % 4];
            }
            kernels->narrow(from, PD_LINE, dtypes[d], out);
            for (size_t i = 0; i < PD_LINE; i++) {
                CHECK(out[i] == (expected[i % 4] | (i & 4 ? 0x8000 : 0)), "dtype %zu: %a gave %#x",
                      d, from[i], out[i]);
            }
        }
    }
    return true;
}

static bool narrow_gives_infinity_and_zero_outside_float16(const pd_kernels *kernels)
{
    for (int power = 16; power < 128; power++) {
        const float huge = ldexpf(1.25F, power);
        const float tiny = ldexpf(1.25F, -10 - power);
        const float from[PD_LINE] = {huge, -huge, tiny, -tiny};
        uint16_t out[4];
        kernels->narrow(from, LENGTH(out), PD_FLOAT16, out);
        CHECK(out[0] == 0x7C00 && out[1] == 0xFC00 && out[2] == 0 && out[3] == 0x8000, "%d", power);
    }
    return true;
}

static bool narrow_keeps_what_is_not_finite_and_writes_only_its_count(const pd_kernels *kernels)
{
    /* Rounding the bits of these NaNs would give an infinity, or carry into the sign. */
    static const uint32_t cases[] = {0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000,
                                     0xFF800000, 0x80000000, 0x3F800000};
    float from[3 * PD_LINE];
    for (size_t i = 0; i < LENGTH(from); i++) {
        memcpy(from + i, cases + i % LENGTH(cases), sizeof *from);
    }
    for (size_t d = 0; d < LENGTH(dtypes); d++) {
        for (size_t count = 1; count <= LENGTH(from); count++) {
            char out[1 + sizeof from];
            memset(out, 0x55, sizeof out);
            kernels->narrow(from, count, dtypes[d], out + 1);
            for (size_t i = 0; i < LENGTH(from); i++) {
                const float expected = i < count ? from[i] : value_of(0x55555555, dtypes[d]);
                CHECK(is_same(value_at(out + 1, dtypes[d], i), expected),
                      "dtype %zu, value %zu of %zu", d, i, count);
            }
        }
    }
    return true;
}

/* Whether `got` is start + the sum of a[k * a_step] * b[k * b_step], within the bound of a sum. */
static bool is_sum(float got, double start, const float *a, size_t a_step, const float *b,
                   size_t b_step, size_t depth, size_t roundings)
{
    double exact = start;
    double size = fabs(start);
    for (size_t k = 0; k < depth; k++) {
        const double term = (double)a[k * a_step] * b[k * b_step];
        exact += term;
        size += fabs(term);
    }
    return fabs(got - exact) <= (double)roundings * 0x1p-24 * size;
}

#define MOST_DOT_ROWS ((size_t)19)
#define MOST_DOT_OUTPUTS ((size_t)72)
#define DEEPEST ((size_t)2144)

/* Stores random values in a dtype, and gives them as float32 too. */
static void fill_both(char *stored, float *exact, pd_dtype dtype, size_t count, uint64_t *state)
{
    fill_values(stored, dtype, count, state);
    for (size_t i = 0; i < count; i++) {
        exact[i] = value_at(stored, dtype, i);
    }
}

/* The job needs its dtypes and sizes. Nothing past its rows and outputs may change. */
static bool gives_dots(const pd_kernels *kernels, pd_dots job, uint64_t *state)
{
    static char x[MOST_DOT_ROWS * DEEPEST * sizeof(float)];
    static char weights[MOST_DOT_OUTPUTS * DEEPEST * sizeof(float)];
    static float exact_x[MOST_DOT_ROWS * DEEPEST];
    static float exact_weights[MOST_DOT_OUTPUTS * DEEPEST];
    static float packed[MOST_DOT_ROWS * DEEPEST];
    static float out[MOST_DOT_ROWS + 1][MOST_DOT_OUTPUTS + 1];
    const size_t depth = job.depth;
    fill_both(x, exact_x, job.x_dtype, job.rows * depth, state);
    fill_both(weights, exact_weights, job.dtype, job.outputs * depth, state);
    set_all((float *)out, sizeof out / sizeof(float), 0.3F);
    job.packed = packed;
    job.weights = job.ahead = weights;
    job.stride = depth * width(job.dtype);
    job.out = (float *)out;
    job.out_stride = LENGTH(out[0]);
    kernels->pack(&job, x, depth);
    kernels->dots(&job);
    for (size_t r = 0; r < LENGTH(out); r++) {
        for (size_t o = 0; o < LENGTH(out[0]); o++) {
            CHECK(r < job.rows && o < job.outputs
                      ? is_sum(out[r][o], 0.3F, exact_x + r * depth, 1, exact_weights + o * depth,
                               1, depth, depth / 4 + 8)
                      : out[r][o] == 0.3F,
                  "row %zu, output %zu", r, o);
        }
    }
    return true;
}

static bool dots_are_within_their_bound(const pd_kernels *kernels)
{
    /* Depth and outputs. */
    static const size_t sizes[][2] = {{32, 4}, {96, MOST_DOT_OUTPUTS}, {1024, 4}, {DEEPEST, 8}};
    uint64_t state = 2;
    for (size_t round = 0; round < 9 * MOST_DOT_ROWS; round++) {
        const size_t *size = sizes[round % LENGTH(sizes)];
        const pd_dots job = {.x_dtype = dtypes[round % 3],
                             .dtype = dtypes[round / 3 % 3],
                             .rows = 1 + round / 9,
                             .depth = size[0],
                             .outputs = size[1]};
        CHECK(gives_dots(kernels, job, &state), "round %zu", round);
    }
    return true;
}

static bool mixes_are_within_their_bound(const pd_kernels *kernels)
{
    enum {
        ROWS = 13,
        WIDTH = 10 * PD_LINE
    };
    static float x[KEYS * ROWS];
    static float values[KEYS * WIDTH];
    const void *lines[KEYS];
    uint64_t state = 3;
    fill_values(x, PD_FLOAT32, LENGTH(x), &state);
    fill_values(values, PD_FLOAT32, LENGTH(values), &state);
    for (size_t k = 0; k < KEYS; k++) {
        lines[k] = values + k * WIDTH;
    }
    for (size_t round = 0; round < 52; round++) {
        float out[ROWS * WIDTH];
        set_all(out, LENGTH(out), 0.3F);
        const pd_mix job = {.x = x,
                            .rows = 1 + round % ROWS,
                            .x_stride = round % 2 ? 1 : KEYS,
                            .x_step = round % 2 ? ROWS : 1,
                            .depth = 1 + round * round % KEYS,
                            .lines = lines,
                            .width = (1 + round % 9) * PD_LINE,
                            .out = out,
                            .out_stride = WIDTH};
        kernels->mix(&job);
        for (size_t i = 0; i < LENGTH(out); i++) {
            const size_t row = i / WIDTH;
            CHECK(row < job.rows && i % WIDTH < job.width
                      ? is_sum(out[i], 0.3F, x + row * job.x_stride, job.x_step, values + i % WIDTH,
                               WIDTH, job.depth, job.depth + 4)
                      : out[i] == 0.3F,
                  "round %zu, row %zu, column %zu", round, row, i % WIDTH);
        }
    }
    return true;
}

static bool scores_are_within_their_bound(const pd_kernels *kernels)
{
    static float keys[19][70];
    static float queries[LENGTH(keys[0]) * PD_QUERIES];
    const void *lines[LENGTH(keys)];
    uint64_t state = 4;
    fill_values(queries, PD_FLOAT32, LENGTH(queries), &state);
    for (size_t k = 0; k < LENGTH(keys); k++) {
        fill_values(keys[k], PD_FLOAT32, LENGTH(keys[k]), &state);
        lines[k] = keys[k];
    }
    for (size_t round = 0; round < 150; round++) {
        float out[LENGTH(keys) * PD_QUERIES];
        set_all(out, LENGTH(out), UNTOUCHED);
        const size_t end = 1 + round % PD_QUERIES;
        const pd_scores job = {.queries = queries,
                               .first = round % 5 ? random_word(&state) % end : 0,
                               .end = end,
                               .depth = 1 + round % LENGTH(keys[0]),
                               .keys = lines,
                               .count = 1 + round % LENGTH(keys),
                               .out = out};
        kernels->scores(&job);
        for (size_t i = 0; i < LENGTH(out); i++) {
            const size_t k = i / PD_QUERIES;
            const size_t q = i % PD_QUERIES;
            CHECK(k < job.count && q >= job.first && q < end
                      ? is_sum(out[i], 0, keys[k], 1, queries + q, PD_QUERIES, job.depth,
                               job.depth + 4)
                      : out[i] == UNTOUCHED,
                  "round %zu, key %zu, query %zu", round, k, q);
        }
    }
    return true;
}

/* Of either sign. Half are evenly spread up to `usual`, and the others over many decades. */
static float random_argument(uint64_t *state, double usual)
{
    const double size = random_word(state) % 2 ? 1 : pow(10, random_between(state, -9, 9));
    return (float)(random_between(state, -usual, usual) * size);
}

static bool gates_are_within_their_bound(const pd_kernels *kernels)
{
    static const float factors[][2] = {{1, 0}, {1.702F, 0}, {1.5957691F, 0.07135482F}};
    uint64_t state = 5;
    for (size_t round = 0; round < 60; round++) {
        const float *factor = factors[round % LENGTH(factors)];
        float from[PD_TILE];
        float out[PD_TILE];
        for (size_t i = 0; i < PD_TILE; i++) {
            out[i] = from[i] = random_argument(&state, round % 2 ? 4 : 80);
        }
        const size_t count = PD_TILE - round;
        kernels->gate(out, count, factor[0], factor[1]);
        for (size_t i = 0; i < count; i++) {
            const double x = from[i];
            const double t = factor[0] * x + factor[1] * x * x * x;
            const double exact = x / (1 + exp(-t));
            const bool near = fabs(out[i] - exact) <= (6e-7 + 4e-7 * fabs(t)) * fabs(exact);
            const bool at_cut = fabs(t / -69 - 1) < 4e-7;
            CHECK(t < -69 ? out[i] == 0 || (at_cut && near) : near || (at_cut && out[i] == 0),
                  "round %zu: %.9g gave %.9g for %.9g", round, x, out[i], exact);
        }
        for (size_t i = pd_whole_lines(count); i < PD_TILE; i++) {
            CHECK(out[i] == from[i], "round %zu, value %zu", round, i);
        }
    }
    return true;
}

static bool curves_are_within_their_bounds(const pd_kernels *kernels)
{
    uint64_t state = 7;
    for (size_t round = 0; round < 30; round++) {
        float from[PD_TILE];
        float out[3][PD_TILE];
        for (size_t i = 0; i < PD_TILE; i++) {
            out[0][i] = out[1][i] = out[2][i] = from[i] =
                random_argument(&state, round % 2 ? 3 : 68);
        }
        kernels->sigmoid(out[0], PD_TILE);
        kernels->softplus(out[1], PD_TILE);
        kernels->tanh(out[2], PD_TILE);
        for (size_t i = 0; i < PD_TILE; i++) {
            const double x = from[i];
            const double exact[] = {1 / (1 + exp(-x)), log1p(exp(x)), tanh(x)};
            for (size_t curve = 0; curve < LENGTH(exact); curve++) {
                const double of_decay = x < -69 ? 1 : 8e-7 + 2e-7 * fmin(fabs(x), 69);
                const double relative = curve == 2 ? 2e-6 : of_decay;
                CHECK(fabs(out[curve][i] - exact[curve]) <= relative * fabs(exact[curve]),
                      "curve %zu: %.9g gave %.9g for %.9g", curve, x, out[curve][i], exact[curve]);
            }
        }
    }
    return true;
}

static bool gelu_is_within_its_bound(const pd_kernels *kernels)
{
    uint64_t state = 6;
    for (size_t round = 0; round < 60; round++) {
        float from[PD_TILE];
        float out[PD_TILE];
        for (size_t i = 0; i < PD_TILE; i++) {
            out[i] = from[i] = random_argument(&state, round % 2 ? 3 : 15);
        }
        kernels->gelu(out, PD_TILE);
        for (size_t i = 0; i < PD_TILE; i++) {
            const double x = from[i];
            const double exact = x * erfc(-x / sqrt(2)) / 2;
            CHECK(fabs(out[i] - exact) <= 4e-7 * fabs(x), "%.9g gave %.9g for %.9g", x, out[i],
                  exact);
        }
    }
    return true;
}

static pd_softmax empty_softmax(void)
{
    pd_softmax softmax = {.total = {0}};
    set_all(softmax.top, PD_QUERIES, -FLT_MAX);
    return softmax;
}

/* With one key, the best score is that key's. */
static bool caps_are_within_their_bound(const pd_kernels *kernels)
{
    static const float caps[] = {50, 30, 1, 0.013F, 7e5F};
    uint64_t state = 6;
    for (size_t round = 0; round < 2000; round++) {
        const float cap = caps[round % LENGTH(caps)];
        float from[PD_QUERIES];
        float values[PD_QUERIES];
        for (size_t q = 0; q < PD_QUERIES; q++) {
            values[q] = from[q] = random_argument(&state, (round % 2 ? 0.5 : 10) * cap);
        }
        pd_softmax softmax = empty_softmax();
        kernels->soften(values, 1, PD_QUERIES, cap, &softmax);
        for (size_t q = 0; q < PD_QUERIES; q++) {
            const double exact = cap * tanh((double)from[q] / cap);
            CHECK(fabs(softmax.top[q] - exact) <= 2e-6 * fabs(exact), "cap %g: %.9g gave %.9g", cap,
                  from[q], softmax.top[q]);
            CHECK(values[q] == 1 && softmax.total[q] == 1, "cap %g: %.9g", cap, from[q]);
        }
    }
    return true;
}

static bool is_decay(float got, float value, float top)
{
    const float t = value - top;
    return t < -69 ? got == 0 : fabs(got / exp((double)t) - 1) <= 3e-7 - 2e-7 * t;
}

static bool soften_keeps_a_running_softmax(const pd_kernels *kernels)
{
    static const double depths[] = {1e-3, 1, 10, 100};
    uint64_t state = 7;
    pd_softmax softmax = empty_softmax();
    for (size_t round = 0; round < 120; round++) {
        const size_t keys = 1 + random_word(&state) % KEYS;
        const size_t queries = 1 + round % PD_QUERIES;
        const double depth = depths[round / 5 % LENGTH(depths)];
        float from[KEYS * PD_QUERIES];
        float out[KEYS * PD_QUERIES];
        for (size_t i = 0; i < LENGTH(from); i++) {
            const float score = (float)random_between(&state, -depth, depth);
            out[i] = from[i] = random_word(&state) % 8 ? score : -INFINITY;
        }
        const pd_softmax before = softmax = round % 5 ? softmax : empty_softmax();
        kernels->soften(out, keys, queries, 0, &softmax);
        for (size_t q = 0; q < queries; q++) {
            float top = before.top[q];
            double total = (double)before.total[q] * softmax.shrink[q];
            for (size_t i = q; i < keys * PD_QUERIES; i += PD_QUERIES) {
                CHECK(is_decay(out[i], from[i], softmax.top[q]), "round %zu, score %zu", round, i);
                top = fmaxf(top, from[i]);
                total += out[i];
            }
            CHECK(softmax.top[q] == top && is_decay(softmax.shrink[q], before.top[q], top),
                  "round %zu, query %zu", round, q);
            CHECK(fabs(softmax.total[q] - total) <= (double)(keys + 1) * 0x1p-24 * total,
                  "round %zu, query %zu", round, q);
        }
    }
    return true;
}

static bool hidden_scores_change_no_bit_of_a_softmax(const pd_kernels *kernels)
{
    uint64_t state = 8;
    for (size_t round = 0; round < 8; round++) {
        const float cap = round % 2 ? 1.5F : 0;
        const size_t keys = round / 2 * 7;
        float dense[KEYS * PD_QUERIES];
        float sparse[KEYS * PD_QUERIES];
        fill_values(dense, PD_FLOAT32, LENGTH(dense), &state);
        set_all(sparse, LENGTH(sparse), -INFINITY);
        for (size_t i = 0; i < keys * PD_QUERIES; i++) {
            sparse[(i / PD_QUERIES * 3 + i % 3) * PD_QUERIES + i % PD_QUERIES] = dense[i];
        }
        pd_softmax expected = empty_softmax();
        pd_softmax got = expected;
        kernels->soften(dense, keys, PD_QUERIES, cap, &expected);
        kernels->soften(sparse, KEYS, PD_QUERIES, cap, &got);
        set_all(sparse, LENGTH(sparse), -INFINITY);
        kernels->soften(sparse, KEYS, PD_QUERIES, cap, &got);
        for (size_t q = 0; q < PD_QUERIES; q++) {
            CHECK(is_same(got.top[q], expected.top[q]) && is_same(got.total[q], expected.total[q]),
                  "round %zu, query %zu", round, q);
            CHECK(got.shrink[q] == 1 && sparse[q] == 0, "round %zu, query %zu", round, q);
        }
    }
    return true;
}

static bool products_and_norms_are_near_float64_and_apart_from_the_batch(const pd_kernels *kernels)
{
    /* Rows, depth and outputs. */
    static const size_t sizes[][3] = {
        {1, 1, 1},     {2, 16, 64},  {4, 33, 1},    {5, 1, 33},    {6, 48, 80},   {11, 15, 67},
        {26, 70, 18},  {3, 1024, 4}, {8, 1025, 7},  {25, 2800, 2}, {2, 17, 2100}, {50, 66, 17},
        {49, 3, 1100}, {200, 19, 5}, {7, 32, 1102}, {13, 2080, 6}, {56, 1440, 4}};
    for (size_t round = 0; round < 6 * LENGTH(sizes); round++) {
        const size_t *size = sizes[round / 6];
        const product_trial trial = {.seed = round,
                                     .dtype = dtypes[round % 3],
                                     .rows = size[0],
                                     .depth = size[1],
                                     .outputs = size[2],
                                     .threads = round % 5 == 4 ? 5 : 1,
                                     .transposed = round % 2,
                                     .biased = round % 4 < 2};
        CHECK(product_passes(kernels, trial) && norm_passes(kernels, trial), "round %zu", round);
        CHECK(coarse_passes(kernels, trial), "round %zu", round);
        CHECK(experts_pass(kernels, trial), "round %zu", round);
    }
    return true;
}

static bool attention_is_near_float64_and_apart_from_the_batch(const pd_kernels *kernels)
{
    /* The pool's heads, the size of a group, and the sizes of a key and a value. */
    static const size_t shapes[][4] = {{1, 1, 1, 1},  {2, 2, 16, 16}, {1, 1, 32, 80}, {1, 7, 20, 7},
                                       {2, 3, 5, 33}, {1, 50, 3, 2},  {3, 1, 17, 16}};
    static const size_t windows[] = {SIZE_MAX, 1, 9, SIZE_MAX, 70};
    for (size_t round = 0; round < 6 * LENGTH(shapes); round++) {
        const size_t *shape = shapes[round % LENGTH(shapes)];
        const bool prompts = round % 4 == 1 && shape[1] < PD_QUERIES;
        const attention_trial trial = {.seed = round,
                                       .dtype = dtypes[round % 3],
                                       .sequences = prompts ? 2 : 6,
                                       .longest = prompts ? 80 : 140,
                                       .most_new = prompts ? 60 : 2,
                                       .threads = 1 + round % 2,
                                       .pool_heads = shape[0],
                                       .group = shape[1],
                                       .key_size = shape[2],
                                       .value_size = shape[3],
                                       .window = windows[round % LENGTH(windows)],
                                       .scale = round % 11 < 9 ? 0.3F : 20,
                                       .cap = round % 13 < 4 ? 2 : 0,
                                       .sinks = round % 8 < 3};
        CHECK(attention_passes(kernels, trial), "round %zu", round);
    }
    return true;
}

/* A tile's windows start at different positions, but its chunks must start at fixed ones. */
static bool windows_over_several_chunks_are_apart_from_the_batch(const pd_kernels *kernels)
{
    for (size_t round = 0; round < 8; round++) {
        const attention_trial trial = {.seed = round,
                                       .dtype = PD_FLOAT32,
                                       .sequences = 2,
                                       .longest = 260,
                                       .most_new = 40,
                                       .threads = 1,
                                       .pool_heads = 1,
                                       .group = 1,
                                       .key_size = 4,
                                       .value_size = 4,
                                       .window = 63 + 11 * round,
                                       .scale = 1};
        CHECK(attention_passes(kernels, trial), "round %zu", round);
    }
    return true;
}

static bool logits_lie_within_the_bounds_of_their_sketch(const pd_kernels *kernels)
{
    /* Rows, depth and outputs. */
    static const size_t sizes[][3] = {{1, 1, 1},   {3, 7, 20},  {2, 64, 16}, {11, 65, 9},
                                      {1, 9, 530}, {2, 200, 5}, {2, 1100, 3}};
    for (size_t round = 0; round < 60 * LENGTH(sizes); round++) {
        const size_t *size = sizes[round % LENGTH(sizes)];
        const product_trial trial = {.seed = round,
                                     .dtype = dtypes[round % 3],
                                     .rows = size[0],
                                     .depth = size[1],
                                     .outputs = size[2],
                                     .biased = round % 2};
        CHECK(sketch_passes(kernels, trial), "round %zu", round);
    }
    return true;
}

const test model_tests[] = {
    TEST(widen_is_exact_and_fills_the_last_line),
    TEST(narrow_rounds_to_the_nearest_and_ties_to_even),
    TEST(narrow_gives_infinity_and_zero_outside_float16),
    TEST(narrow_keeps_what_is_not_finite_and_writes_only_its_count),
    TEST(dots_are_within_their_bound),
    TEST(mixes_are_within_their_bound),
    TEST(scores_are_within_their_bound),
    TEST(gates_are_within_their_bound),
    TEST(curves_are_within_their_bounds),
    TEST(gelu_is_within_its_bound),
    TEST(caps_are_within_their_bound),
    TEST(soften_keeps_a_running_softmax),
    TEST(hidden_scores_change_no_bit_of_a_softmax),
    TEST(products_and_norms_are_near_float64_and_apart_from_the_batch),
    TEST(logits_lie_within_the_bounds_of_their_sketch),
    TEST(attention_is_near_float64_and_apart_from_the_batch),
    TEST(windows_over_several_chunks_are_apart_from_the_batch),
    {0},
};
