#include "trials.h"

#include "arena.h"
#include "model/attention.h"
#include "model/pointwise.h"
#include "model/product.h"
#include "values.h"

typedef struct {
    char *data;
    double *exact;
} array;

static array random_array(arena *memory, pd_dtype dtype, size_t count, uint64_t *state)
{
    const array made = {take_values(memory, dtype, count), take(memory, count * sizeof(double))};
    fill_values(made.data, dtype, count, state);
    for (size_t i = 0; i < count; i++) {
        made.exact[i] = value_at(made.data, dtype, i);
    }
    return made;
}

static bool check_product(const pd_kernels *kernels, product_trial trial, arena *memory)
{
    uint64_t *state = &trial.seed;
    const pd_dtype dtype = trial.dtype;
    const array x = random_array(memory, dtype, trial.rows * trial.depth, state);
    const array weight = random_array(memory, dtype, trial.depth * trial.outputs, state);
    const array bias = random_array(memory, dtype, trial.outputs, state);
    char *const whole = take_values(memory, dtype, trial.rows * trial.outputs);
    pd_product job = {.linear = {.weight = weight.data,
                                 .bias = trial.biased ? bias.data : NULL,
                                 .dtype = dtype,
                                 .layout = trial.transposed ? PD_BY_INPUT : PD_BY_OUTPUT,
                                 .depth = trial.depth,
                                 .outputs = trial.outputs},
                      .x = x.data,
                      .out = whole,
                      .dtype = dtype,
                      .rows = trial.rows};
    pd_plan_product(&job, trial.threads);
    run(memory, &job.work, kernels);
    for (size_t r = 0; r < trial.rows; r++) {
        for (size_t o = 0; o < trial.outputs; o++) {
            double exact = trial.biased ? bias.exact[o] : 0;
            double size = fabs(exact);
            for (size_t d = 0; d < trial.depth; d++) {
                const size_t at = trial.transposed ? d * trial.outputs + o : o * trial.depth + d;
                const double term = x.exact[r * trial.depth + d] * weight.exact[at];
                exact += term;
                size += fabs(term);
            }
            const double got = value_at(whole, dtype, r * trial.outputs + o);
            CHECK(is_near(got, exact, (double)(trial.depth + 4) * 0x1p-24 * size, dtype),
                  "row %zu, output %zu: %.9g for %.9g", r, o, got, exact);
        }
    }

    /* A pick past the last row stands for a row of NaNs. */
    const size_t in_bytes = trial.depth * pd_dtype_size(dtype);
    const size_t out_bytes = trial.outputs * pd_dtype_size(dtype);
    const size_t rows = 1 + below(state, below(state, 2) ? 7 : trial.rows + 7);
    size_t *picks = take(memory, rows * sizeof *picks);
    char *picked = take_values(memory, dtype, rows * trial.depth);
    for (size_t r = 0; r < rows; r++) {
        picks[r] = below(state, trial.rows + (r ? trial.rows / 4 + 1 : 0));
        if (picks[r] < trial.rows) {
            memcpy(picked + r * in_bytes, x.data + picks[r] * in_bytes, in_bytes);
        }
    }
    job.x = picked;
    job.rows = rows;
    job.out = take_values(memory, dtype, rows * trial.outputs);
    pd_plan_product(&job, 1 + below(state, 8));
    run(memory, &job.work, kernels);
    for (size_t r = 0; r < rows; r++) {
        const char *got = job.out + r * out_bytes;
        CHECK(picks[r] < trial.rows ? memcmp(got, whole + picks[r] * out_bytes, out_bytes) == 0
                                    : isnan(value_at(got, dtype, 0)),
              "row %zu, as row %zu of %zu", picks[r], r, rows);
    }
    return true;
}

bool product_passes(const pd_kernels *kernels, product_trial trial)
{
    arena memory = {.count = 0};
    const bool passed = check_product(kernels, trial, &memory);
    free_all(&memory);
    return passed;
}

static bool check_norm(const pd_kernels *kernels, product_trial trial, arena *memory)
{
    const pd_dtype dtype = trial.dtype;
    const size_t width = trial.depth;
    const size_t bytes = width * pd_dtype_size(dtype);
    const array x = random_array(memory, dtype, trial.rows * width, &trial.seed);
    const array weight = random_array(memory, dtype, width, &trial.seed);
    char *const whole = take_values(memory, dtype, trial.rows * width);
    pd_norm job = {.x = x.data,
                   .weight = weight.data,
                   .out = whole,
                   .dtype = dtype,
                   .weight_dtype = dtype,
                   .rows = trial.rows,
                   .width = width,
                   .groups = 1,
                   .epsilon = 0x1p-10F};
    pd_plan_norm(&job);
    run(memory, &job.work, kernels);
    const double rounding = dtype == PD_FLOAT32 ? 0x1p-24 : dtype == PD_FLOAT16 ? 0x1p-11 : 0x1p-8;
    for (size_t r = 0; r < trial.rows; r++) {
        const double *row = x.exact + r * width;
        double mean = 0;
        for (size_t i = 0; i < width; i++) {
            mean += row[i] * row[i] / (double)width;
        }
        for (size_t i = 0; i < width; i++) {
            const double exact = weight.exact[i] * row[i] / sqrt(mean + 0x1p-10);
            const double error = fabs(exact) * (((double)width / 32 + 12) * 0x1p-24 + rounding) +
                                 (dtype == PD_FLOAT16 ? fabs(weight.exact[i]) * 0x1p-25 : 0);
            const double got = value_at(whole, dtype, r * width + i);
            CHECK(is_near(got, exact, error, dtype), "row %zu, value %zu: %.9g for %.9g", r, i, got,
                  exact);
        }
    }

    const size_t pick = below(&trial.seed, trial.rows);
    job.x += pick * bytes;
    job.rows = 1;
    job.out = take_values(memory, dtype, width);
    pd_plan_norm(&job);
    run(memory, &job.work, kernels);
    CHECK(memcmp(job.out, whole + pick * bytes, bytes) == 0, "row %zu alone", pick);
    return true;
}

bool norm_passes(const pd_kernels *kernels, product_trial trial)
{
    arena memory = {.count = 0};
    const bool passed = check_norm(kernels, trial, &memory);
    free_all(&memory);
    return passed;
}

/* The sequences lie end to end, each position at a place. Places in a shared prefix have one node,
 * which is the first such place. The arrays are [nodes, heads, size]. */
typedef struct {
    attention_trial trial;
    size_t places, heads;
    int32_t *nodes;
    array queries, keys, values;
    float *sinks;
} forest;

typedef struct {
    size_t start, position;
} token;

static size_t first_seen(const forest *trees, token one)
{
    return one.start + one.position + 1 - pd_min_size(one.position + 1, trees->trial.window);
}

/* Returns the number of new tokens. */
static size_t grow(forest *trees, token *tokens, uint64_t *state)
{
    size_t count = 0;
    for (size_t s = 0; s < trees->trial.sequences; s++) {
        const size_t longest = trees->trial.longest;
        const size_t length = longest - below(state, below(state, 2) ? longest : 1 + longest / 16);
        const token parent = count ? tokens[below(state, count)] : (token){0, 0};
        const size_t most = count ? pd_min_size(parent.position + 1, length) : 0;
        const size_t shared = most - below(state, below(state, 2) ? most + 1 : 1 + most / 16);
        const size_t fresh = 1 + below(state, pd_min_size(trees->trial.most_new, length));
        for (size_t p = 0; p < length; p++) {
            const size_t place = trees->places + p;
            trees->nodes[place] = p < shared ? trees->nodes[parent.start + p] : (int32_t)place;
            if (p + fresh >= length) {
                tokens[count++] = (token){trees->places, p};
            }
        }
        trees->places += length;
    }
    return count;
}

static pd_heads take_heads(arena *memory, pd_dtype dtype, size_t count, size_t heads, size_t size)
{
    const size_t bytes = size * pd_dtype_size(dtype);
    return (pd_heads){take_values(memory, dtype, count * heads * size), (ptrdiff_t)bytes,
                      (ptrdiff_t)(heads * bytes)};
}

static void put(pd_heads to, int32_t index, array from, int32_t node)
{
    memcpy(to.data + index * to.stride, from.data + node * to.stride, (size_t)to.stride);
}

/* Returns [tokens, heads, size], or NULL if the core refuses. Every slot holds NaN, unless a token
 * sees it and none writes it. */
static const char *attend(const pd_kernels *kernels, const forest *trees, const token *tokens,
                          size_t count, bool share, size_t threads, arena *memory)
{
    const attention_trial *trial = &trees->trial;
    const pd_dtype dtype = trial->dtype;
    int32_t *slots = take(memory, trees->places * sizeof *slots);
    int32_t *starts = take(memory, count * sizeof *starts);
    int32_t *positions = take(memory, count * sizeof *positions);
    pd_attention job = {
        .queries = take_heads(memory, dtype, count, trees->heads, trial->key_size),
        .keys = take_heads(memory, dtype, count, trial->pool_heads, trial->key_size),
        .values = take_heads(memory, dtype, count, trial->pool_heads, trial->value_size),
        .key_pool = take_heads(memory, dtype, trees->places, trial->pool_heads, trial->key_size),
        .value_pool =
            take_heads(memory, dtype, trees->places, trial->pool_heads, trial->value_size),
        .out = take_heads(memory, dtype, count, trees->heads, trial->value_size),
        .dtype = dtype,
        .tokens = count,
        .heads = trees->heads,
        .pool_heads = trial->pool_heads,
        .key_size = trial->key_size,
        .value_size = trial->value_size,
        .slots = slots,
        .starts = starts,
        .positions = positions,
        .slot_count = trees->places,
        .capacity = trees->places,
        .window = trial->window,
        .scale = trial->scale,
        .cap = trial->cap,
        .sinks = trees->sinks,
        .cuts = take(memory, (count * trial->group + 1) * sizeof(size_t))};
    for (size_t place = 0; place < trees->places; place++) {
        slots[place] = share ? (int32_t)trees->places - 1 - trees->nodes[place] : (int32_t)place;
    }
    for (size_t t = 0; t < count; t++) {
        const size_t own = tokens[t].start + tokens[t].position;
        starts[t] = (int32_t)tokens[t].start;
        positions[t] = (int32_t)tokens[t].position;
        put(job.queries, (int32_t)t, trees->queries, trees->nodes[own]);
        put(job.keys, (int32_t)t, trees->keys, trees->nodes[own]);
        put(job.values, (int32_t)t, trees->values, trees->nodes[own]);
        for (size_t place = first_seen(trees, tokens[t]); place < own; place++) {
            put(job.key_pool, slots[place], trees->keys, trees->nodes[place]);
            put(job.value_pool, slots[place], trees->values, trees->nodes[place]);
        }
    }
    for (size_t t = 0; t < count; t++) {
        const int32_t slot = slots[tokens[t].start + tokens[t].position];
        const pd_heads pools[] = {job.key_pool, job.value_pool};
        for (size_t i = 0; i < LENGTH(pools); i++) {
            memset(pools[i].data + slot * pools[i].stride, POISON, (size_t)pools[i].stride);
        }
    }
    if (!pd_attention_fits(&job)) {
        return NULL;
    }
    pd_plan_attention(&job, threads);
    run(memory, &job.work, kernels);
    return job.out.data;
}

static const double *vector_at(array vectors, int32_t node, size_t heads, size_t head, size_t size)
{
    return vectors.exact + ((size_t)node * heads + head) * size;
}

/* The error allowed is what follows from the bounds in kernels.h. */
static bool check_head(const forest *trees, token one, size_t head, const char *got,
                       double *weights)
{
    const attention_trial *trial = &trees->trial;
    const size_t first = first_seen(trees, one);
    const size_t seen = one.start + one.position + 1 - first;
    const int32_t *nodes = trees->nodes + first;
    const size_t pool_head = head / trial->group;
    const double *query =
        vector_at(trees->queries, nodes[seen - 1], trees->heads, head, trial->key_size);
    const double sink = trees->sinks ? trees->sinks[head] : -INFINITY;
    double top = sink;
    double bottom = trees->sinks ? sink : INFINITY;
    double slip = 0;
    for (size_t k = 0; k < seen; k++) {
        const double *key =
            vector_at(trees->keys, nodes[k], trial->pool_heads, pool_head, trial->key_size);
        double score = 0;
        double size = 0;
        for (size_t d = 0; d < trial->key_size; d++) {
            const double term = query[d] * trial->scale * key[d];
            score += term;
            size += fabs(term);
        }
        weights[k] = trial->cap > 0 ? trial->cap * tanh(score / trial->cap) : score;
        slip = fmax(slip, (double)(trial->key_size + 5) * 0x1p-24 * size +
                              (trial->cap > 0 ? 2e-6 * fabs(weights[k]) : 0));
        top = fmax(top, weights[k]);
        bottom = fmin(bottom, weights[k]);
    }
    double total = exp(sink - top);
    for (size_t k = 0; k < seen; k++) {
        weights[k] = exp(weights[k] - top);
        total += weights[k];
    }
    const double chunks = (double)seen / 64 + 2;
    const double of_weight = slip + 3e-7 * (chunks + 1) + 2.6e-7 * fmin(top - bottom, 69);
    const double relative = 2 * of_weight + 2 * ((double)seen + 2 * chunks + 4) * 0x1p-24;
    for (size_t i = 0; i < trial->value_size; i++) {
        double exact = 0;
        double error = 0;
        for (size_t k = 0; k < seen; k++) {
            const double value = vector_at(trees->values, nodes[k], trial->pool_heads, pool_head,
                                           trial->value_size)[i];
            exact += weights[k] * value;
            error += (relative * weights[k] + 2e-30) * fabs(value); /* below e^-69, a weight is 0 */
        }
        const double value = value_at(got, trial->dtype, head * trial->value_size + i);
        CHECK(is_near(value, exact / total, error / total, trial->dtype),
              "position %zu, head %zu: %.9g for %.9g", one.position, head, value, exact / total);
    }
    return true;
}

static bool check_attention(const pd_kernels *kernels, attention_trial trial, arena *memory)
{
    uint64_t state = trial.seed;
    forest trees = {.trial = trial, .heads = trial.pool_heads * trial.group};
    trees.nodes = take(memory, trial.sequences * trial.longest * sizeof *trees.nodes);
    token *tokens = take(memory, trial.sequences * trial.most_new * sizeof *tokens);
    const size_t count = grow(&trees, tokens, &state);
    const size_t stored = trees.places * trial.pool_heads;
    trees.queries =
        random_array(memory, trial.dtype, stored * trial.group * trial.key_size, &state);
    trees.keys = random_array(memory, trial.dtype, stored * trial.key_size, &state);
    trees.values = random_array(memory, trial.dtype, stored * trial.value_size, &state);
    if (trial.sinks) {
        trees.sinks = take(memory, trees.heads * sizeof *trees.sinks);
        for (size_t head = 0; head < trees.heads; head++) {
            const float sinks[] = {(float)random_between(&state, -5, 5), 0, 100, -INFINITY};
            trees.sinks[head] = sinks[below(&state, 2) * below(&state, LENGTH(sinks))];
        }
    }

    const size_t bytes = trees.heads * trial.value_size * pd_dtype_size(trial.dtype);
    const char *whole = attend(kernels, &trees, tokens, count, true, trial.threads, memory);
    CHECK(whole, "%zu tokens", count);
    double *weights = take(memory, trial.longest * sizeof *weights);
    for (size_t t = 0; t < count; t++) {
        for (size_t head = 0; head < trees.heads; head++) {
            CHECK(check_head(&trees, tokens[t], head, whole + t * bytes, weights), "token %zu", t);
        }
    }

    /* Short steps keep some neighbours together, so that they still share tiles. */
    const size_t others = 1 + below(&state, count);
    size_t *picks = take(memory, others * sizeof *picks);
    token *picked = take(memory, others * sizeof *picked);
    for (size_t t = 0; t < others; t++) {
        const size_t near = t ? picks[t - 1] + below(&state, 4) - 1 : count;
        picks[t] = near < count && below(&state, 4) ? near : below(&state, count);
        picked[t] = tokens[picks[t]];
    }
    const bool share = below(&state, 2);
    const char *got = attend(kernels, &trees, picked, others, share, 1 + below(&state, 8), memory);
    CHECK(got, "%zu tokens", others);
    for (size_t t = 0; t < others; t++) {
        CHECK(memcmp(got + t * bytes, whole + picks[t] * bytes, bytes) == 0,
              "token %zu, as token %zu of %zu", picks[t], t, others);
    }
    return true;
}

bool attention_passes(const pd_kernels *kernels, attention_trial trial)
{
    arena memory = {.count = 0};
    const bool passed = check_attention(kernels, trial, &memory);
    free_all(&memory);
    return passed;
}
