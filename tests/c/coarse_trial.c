#include "trials.h"

#include "arena.h"
#include "model/coarse.h"
#include "model/product.h"
#include "values.h"

/* Groups of unlike sizes: some with an outlier, some of equal values, and some of zeros. */
static char *uneven_values(arena *memory, const pd_kernels *kernels, pd_dtype dtype, size_t count,
                           uint64_t *state)
{
    float *values = take(memory, pd_whole_lines(count) * sizeof *values);
    double size = 1;
    size_t kind = 0;
    for (size_t i = 0; i < count; i++) {
        if (i % PD_GROUP == 0) {
            size = pow(10, random_between(state, -3, 0));
            kind = below(state, 8);
        }
        const double usual = random_between(state, -size, size);
        const double outlier = kind == 0 && below(state, 20) == 0 ? 30 : 1;
        values[i] = (float)(kind == 1 ? 0 : kind == 2 ? size : usual * outlier);
    }
    char *stored = take_values(memory, dtype, count);
    kernels->narrow(values, count, dtype, stored);
    return stored;
}

static double true_weight(const pd_linear *linear, size_t output, size_t input)
{
    if (output >= linear->outputs || input >= linear->depth) {
        return 0;
    }
    const size_t at = linear->layout == PD_BY_OUTPUT ? output * linear->depth + input
                                                     : input * linear->outputs + output;
    return value_at(linear->weight, linear->dtype, at);
}

static double coarse_weight(const pd_linear *copy, size_t output, size_t input)
{
    const size_t groups = pd_parts(copy->depth, PD_GROUP);
    const size_t plane = pd_whole_lines(copy->outputs) * groups;
    const size_t place =
        (output / PD_LINE * groups + input / PD_GROUP) * PD_LINE + output % PD_LINE;
    const uint32_t *words = (const uint32_t *)copy->weight;
    const uint32_t word = words[input % PD_GROUP / 8 * plane + place];
    const uint32_t byte = word >> 8 * (input % 4) & 255;
    const double level = (double)(input % 8 < 4 ? byte % 16 : byte / 16) - 8;
    return level * value_at((const char *)(words + 4 * plane), PD_BFLOAT16, place);
}

static bool is_near_the_weights(const pd_linear *copy, const pd_linear *linear)
{
    for (size_t o = 0; o < pd_whole_lines(linear->outputs); o++) {
        for (size_t first = 0; first < linear->depth; first += PD_GROUP) {
            double peak = 0;
            double squares = 0;
            for (size_t k = first; k < first + PD_GROUP; k++) {
                peak = fmax(peak, fabs(true_weight(linear, o, k)));
                squares += pow(coarse_weight(copy, o, k) - true_weight(linear, o, k), 2);
            }
            CHECK(sqrt(squares / PD_GROUP) <= 0.13 * peak, "output %zu, input %zu", o, first);
        }
    }
    return true;
}

/* The input is off by half a step of its group at most, and the sum by its roundings. */
static bool is_product(const pd_product *job, size_t row, size_t output)
{
    const pd_linear *copy = &job->linear;
    double exact = copy->bias ? value_at(copy->bias, copy->dtype, output) : 0;
    double size = fabs(exact);
    double error = 0;
    for (size_t first = 0; first < copy->depth; first += PD_GROUP) {
        double peak = 0;
        double weights = 0;
        for (size_t k = first; k < pd_min_size(first + PD_GROUP, copy->depth); k++) {
            const double x = value_at(job->x, job->dtype, row * copy->depth + k);
            const double weight = coarse_weight(copy, output, k);
            exact += x * weight;
            size += fabs(x * weight);
            peak = fmax(peak, fabs(x));
            weights += fabs(weight);
        }
        error += 0.501 * peak / 127 * weights;
    }
    error += (double)(pd_parts(copy->depth, PD_GROUP) + 2) * 0x1p-24 * (size + error);
    const double got = value_at(job->out, job->dtype, row * copy->outputs + output);
    CHECK(is_near(got, exact, error, job->dtype), "%.9g for %.9g", got, exact);
    return true;
}

static bool check_coarse(const pd_kernels *kernels, product_trial trial, arena *memory)
{
    uint64_t *state = &trial.seed;
    const pd_dtype dtype = trial.dtype;
    const pd_linear linear = {
        .weight = uneven_values(memory, kernels, dtype, trial.depth * trial.outputs, state),
        .bias = trial.biased ? uneven_values(memory, kernels, dtype, trial.outputs, state) : NULL,
        .dtype = dtype,
        .layout = trial.transposed ? PD_BY_INPUT : PD_BY_OUTPUT,
        .depth = trial.depth,
        .outputs = trial.outputs};
    pd_coarsening making = {.linear = &linear, .copy = take(memory, pd_coarse_size(&linear))};
    pd_plan_coarsening(&making);
    run(memory, &making.work, kernels);

    char *x = uneven_values(memory, kernels, dtype, trial.rows * trial.depth, state);
    pd_product job = {.linear = linear,
                      .x = x,
                      .out = take_values(memory, dtype, trial.rows * trial.outputs),
                      .dtype = dtype,
                      .rows = trial.rows};
    job.linear.layout = PD_COARSE;
    job.linear.weight = making.copy;
    CHECK(is_near_the_weights(&job.linear, &linear), "the copy");

    /* If there are several rows, one has a NaN, which must reach its outputs and no others. */
    const size_t poisoned = trial.rows > 1 ? below(state, trial.rows) : SIZE_MAX;
    if (poisoned < trial.rows) {
        set_bits(x, dtype, poisoned * trial.depth + below(state, trial.depth), UINT32_MAX);
    }
    pd_plan_product(&job, trial.threads);
    run(memory, &job.work, kernels);
    for (size_t r = 0; r < trial.rows; r++) {
        for (size_t o = 0; o < trial.outputs; o++) {
            CHECK(r == poisoned ? isnan(value_at(job.out, dtype, r * trial.outputs + o))
                                : is_product(&job, r, o),
                  "row %zu, output %zu", r, o);
        }
    }
    return true;
}

bool coarse_passes(const pd_kernels *kernels, product_trial trial)
{
    arena memory = {.count = 0};
    const bool passed = check_coarse(kernels, trial, &memory);
    free_all(&memory);
    return passed;
}
