#include "trials.h"

#include "arena.h"
#include "model/sketch.h"
#include "values.h"

static double pick(uint64_t *state, const double *values, size_t count)
{
    return values[below(state, count)];
}

/* Rows of one random size, with outliers, equal rows, zeros and a large common part. */
static void fill_hostile(float *values, size_t rows, size_t width, uint64_t *state)
{
    static const double sizes[] = {1, 1, 1, 1, 0.02, 300, 1e-8, 1e-22, 1e-41, 1e7, 1e20, 0};
    static const double commons[] = {0, 0, 1, 1000};
    const double size = pick(state, sizes, LENGTH(sizes));
    const double common = pick(state, commons, LENGTH(commons));
    for (size_t row = 0; row < rows; row++) {
        const size_t kind = below(state, 8);
        for (size_t i = 0; i < width; i++) {
            const double outlier = kind == 2 && below(state, 40) == 0 ? 500 : 1;
            const double own = kind == 3 ? 1 : random_between(state, -1, 1) * outlier;
            const double value = kind == 0 ? 0 : size * (own + common * sin((double)i));
            values[row * width + i] =
                kind == 1 && row ? values[(row - 1) * width + i] : (float)value;
        }
    }
}

/* The values, rounded to a dtype in place, and a copy of them in that dtype. */
static char *stored(arena *memory, const pd_kernels *kernels, float *values, size_t count,
                    pd_dtype dtype)
{
    char *copy = take_values(memory, dtype, count);
    pd_round_through(copy, dtype, kernels, values, count);
    return copy;
}

static float *zeros(arena *memory, size_t count)
{
    return memset(take(memory, count * sizeof(float)), 0, count * sizeof(float));
}

/* The state that points along what rounding took from the first token, where its bound is tight. */
static void aim(const pd_sketch *sketch, const float *weights, const float *typical, float *hidden)
{
    const pd_sheet *sheet = (const pd_sheet *)sketch->sheets;
    for (size_t word = 0; word < pd_round_up(sketch->layer.linear.depth) / 4; word++) {
        for (size_t byte = 0; byte < 4; byte++) {
            const size_t i = pd_column_of(word, byte);
            if (i < sketch->layer.linear.depth && sheet->step[0] > 0) {
                const double kept = (double)(sheet->words[word * PD_LINE] >> 8 * byte & 255) - 128;
                const double w = ((double)weights[i] - sketch->mean[i]) * sketch->scales[i];
                hidden[i] = typical[i] + (float)(w / sheet->step[0] - kept) * sketch->scales[i];
            }
        }
    }
}

static void multiply(arena *memory, const pd_kernels *kernels, pd_product job)
{
    pd_plan_product(&job, 1);
    run(memory, &job.work, kernels);
}

static bool check_row(const pd_kernels *kernels, const pd_bounding *job, const pd_product *layer,
                      size_t row, float *scratch)
{
    const char *logits = layer->out + row * layer->linear.outputs * pd_dtype_size(layer->dtype);
    for (size_t first = 0; first < layer->linear.outputs; first += 7) {
        int32_t tokens[7];
        float alone[7];
        const size_t count = pd_min_size(7, layer->linear.outputs - first);
        for (size_t i = 0; i < count; i++) {
            tokens[i] = (int32_t)(first + count - 1 - i);
        }
        pd_product_at(layer, kernels, row, tokens, count, scratch, alone);
        for (size_t i = 0; i < count; i++) {
            const float logit = value_at(logits, layer->dtype, (size_t)tokens[i]);
            const float upper = job->upper[tokens[i]];
            const float lower = job->lower[tokens[i]];
            CHECK(alone[i] == logit || (isnan(alone[i]) && isnan(logit)), "%a for %a", alone[i],
                  logit);
            CHECK(!(upper < INFINITY) || (lower <= logit && logit <= upper),
                  "token %d: %a is outside [%a, %a]", tokens[i], logit, lower, upper);
        }
    }
    return true;
}

static bool check_sketch(const pd_kernels *kernels, product_trial trial, arena *memory)
{
    uint64_t *state = &trial.seed;
    const size_t depth = trial.depth;
    const size_t padded = pd_round_up(depth);
    const size_t stride = pd_round_up(trial.outputs);
    const size_t rows = trial.rows;
    float *weights = zeros(memory, pd_whole_lines((trial.outputs + 1) * depth));
    float *bias = zeros(memory, stride);
    float *hidden = zeros(memory, pd_whole_lines((rows + 1) * depth));
    float *mean = zeros(memory, padded);
    float *scales = zeros(memory, padded);
    fill_hostile(weights, trial.outputs + 1, depth, state);
    fill_hostile(bias, 1, trial.outputs, state);
    fill_hostile(hidden, rows + 1, depth, state);
    bias[below(state, trial.outputs)] = below(state, 2) ? -INFINITY : -3e38F;
    const float *typical = hidden + rows * depth;
    const double spread = (double)below(state, 3);
    for (size_t i = 0; i < depth; i++) {
        mean[i] = weights[trial.outputs * depth + i];
        scales[i] = (float)pow(10, random_between(state, -spread, spread));
    }
    memcpy(hidden + pd_min_size(rows - 1, 1) * depth, typical, depth * sizeof *hidden);

    pd_sketch sketch = {
        .layer = {.linear = {.weight = stored(memory, kernels, weights, trial.outputs * depth,
                                              trial.dtype),
                             .bias = trial.biased
                                         ? stored(memory, kernels, bias, trial.outputs, trial.dtype)
                                         : NULL,
                             .dtype = trial.dtype,
                             .depth = depth,
                             .outputs = trial.outputs},
                  .dtype = below(state, 2) ? trial.dtype : PD_FLOAT32},
        .mean = mean,
        .scales = scales,
        .sheets = take(memory, pd_sketch_size(trial.outputs, depth))};
    pd_sketching making = {.sketch = &sketch};
    pd_plan_sketching(&making);
    run(memory, &making.work, kernels);
    aim(&sketch, weights, typical, hidden);

    float *centre = zeros(memory, stride);
    pd_product product = sketch.layer;
    product.x = (const char *)typical;
    product.out = (char *)centre;
    product.rows = 1;
    product.dtype = PD_FLOAT32;
    multiply(memory, kernels, product);

    const pd_dtype dtype = sketch.layer.dtype;
    float *rounded = zeros(memory, pd_whole_lines(rows * depth));
    memcpy(rounded, hidden, rows * depth * sizeof *hidden);
    product.x = stored(memory, kernels, rounded, rows * depth, dtype);
    product.out = take_values(memory, dtype, rows * trial.outputs);
    product.rows = rows;
    product.dtype = dtype;
    multiply(memory, kernels, product);

    int16_t *values = take(memory, rows * padded * sizeof *values);
    pd_state *states = take(memory, rows * sizeof *states);
    for (size_t row = 0; row < rows; row++) {
        if (!pd_round_state(&sketch, rounded + row * depth, typical, values + row * padded,
                            &states[row])) {
            return true;
        }
    }
    pd_bounding job = {.sketch = &sketch,
                       .centre = centre,
                       .states = states,
                       .rows = rows,
                       .upper = zeros(memory, rows * stride),
                       .lower = zeros(memory, rows * stride)};
    pd_plan_bounding(&job);
    run(memory, &job.work, kernels);
    float *scratch = take(memory, pd_product_at_scratch(depth) * sizeof *scratch);
    for (size_t row = 0; row < rows; row++, job.upper += stride, job.lower += stride) {
        CHECK(check_row(kernels, &job, &product, row, scratch), "row %zu", row);
    }
    return true;
}

bool sketch_passes(const pd_kernels *kernels, product_trial trial)
{
    arena memory = {.count = 0};
    const bool passed = check_sketch(kernels, trial, &memory);
    free_all(&memory);
    return passed;
}
