#include "trials.h"

#include "arena.h"
#include "model/experts.h"
#include "values.h"

static char *random_values(arena *memory, pd_dtype dtype, size_t count, uint64_t *state)
{
    char *values = take_values(memory, dtype, count);
    fill_values(values, dtype, count, state);
    return values;
}

static void mix(pd_experts *job, const pd_kernels *kernels, size_t threads, arena *memory)
{
    job->out = take_values(memory, job->dtype, job->tokens * job->width);
    pd_group_by_expert(job, take(memory, pd_experts_room(job)), kernels);
    pd_plan_expert_inputs(job, threads);
    run(memory, &job->work, kernels);
    pd_plan_expert_outputs(job, threads);
    run(memory, &job->work, kernels);
}

/* A number in float64, and how far the job's may be from it. */
typedef struct {
    double value, error;
} estimate;

static double unit_rounding(pd_dtype dtype)
{
    return dtype == PD_FLOAT32 ? 0x1p-24 : dtype == PD_FLOAT16 ? 0x1p-11 : 0x1p-8;
}

static estimate dot(const pd_experts *job, size_t token, size_t row)
{
    estimate sum = {0, 0};
    for (size_t i = 0; i < job->width; i++) {
        const double term = (double)value_at(job->x, job->dtype, token * job->width + i) *
                            value_at(job->gate_up, job->dtype, row * job->width + i);
        sum.value += term;
        sum.error += (double)(job->width + 4) * 0x1p-24 * fabs(term);
    }
    sum.error += (fabs(sum.value) + sum.error) * unit_rounding(job->dtype) + 0x1p-25;
    return sum;
}

/* Adds what one of a token's experts gives. Its function is ReLU. */
static void add_visit(const pd_experts *job, size_t token, size_t k, estimate *outputs)
{
    const pd_dtype dtype = job->dtype;
    const size_t expert = (size_t)job->choices[token * job->top_k + k];
    const double share = value_at(job->shares, job->share_dtype, token * job->top_k + k);
    const double rounding =
        3.1 * unit_rounding(dtype) + (double)(job->inner_width + job->top_k + 8) * 0x1p-24;
    for (size_t i = 0; i < job->inner_width; i++) {
        const estimate gate = dot(job, token, 2 * expert * job->inner_width + i);
        const estimate up = dot(job, token, (2 * expert + 1) * job->inner_width + i);
        const double inner = fmax(gate.value, 0) * up.value;
        const double most = (fmax(gate.value, 0) + gate.error) * (fabs(up.value) + up.error);
        const double error = most * (1 + rounding) - fabs(inner) + 0x1p-25;
        for (size_t o = 0; o < job->width; o++) {
            const size_t place = (expert * job->width + o) * job->inner_width + i;
            const double factor = share * value_at(job->down, dtype, place);
            outputs[o].value += factor * inner;
            outputs[o].error += fabs(factor) * error + 0x1p-23;
        }
    }
}

static bool check_experts(const pd_kernels *kernels, product_trial trial, arena *memory)
{
    uint64_t *state = &trial.seed;
    const pd_dtype dtype = trial.dtype;
    pd_experts job = {.count = 1 + below(state, 5),
                      .width = trial.depth,
                      .inner_width = trial.outputs,
                      .function = {.kind = PD_RELU},
                      .tokens = trial.rows,
                      .dtype = dtype,
                      .share_dtype = trial.biased ? PD_FLOAT32 : dtype};
    job.top_k = 1 + below(state, 3);
    const size_t visits = job.tokens * job.top_k;
    const size_t weights = job.count * job.width * job.inner_width;
    job.gate_up = random_values(memory, dtype, 2 * weights, state);
    job.down = random_values(memory, dtype, weights, state);
    job.x = random_values(memory, dtype, job.tokens * job.width, state);
    job.shares = random_values(memory, job.share_dtype, visits, state);
    int64_t *choices = take(memory, visits * sizeof *choices);
    for (size_t i = 0; i < visits; i++) {
        choices[i] = (int64_t)below(state, job.count);
    }
    job.choices = choices;
    CHECK(pd_experts_fit(&job), "%zu experts", job.count);
    mix(&job, kernels, trial.threads, memory);

    const size_t token = below(state, job.tokens);
    const size_t bytes = job.width * pd_dtype_size(dtype);
    const char *in_batch = job.out + token * bytes;
    estimate *outputs = take(memory, job.width * sizeof *outputs);
    memset(outputs, 0, job.width * sizeof *outputs);
    for (size_t k = 0; k < job.top_k; k++) {
        add_visit(&job, token, k, outputs);
    }
    for (size_t o = 0; o < job.width; o++) {
        const double got = value_at(in_batch, dtype, o);
        const bool may_overflow = dtype == PD_FLOAT16 && outputs[o].error > 0x1p-11 * 60000;
        CHECK(may_overflow || is_near(got, outputs[o].value, outputs[o].error, dtype),
              "token %zu, output %zu: %.9g for %.9g", token, o, got, outputs[o].value);
    }

    job.x += token * bytes;
    job.choices += token * job.top_k;
    job.shares += token * job.top_k * pd_dtype_size(job.share_dtype);
    job.tokens = 1;
    mix(&job, kernels, 1 + below(state, 8), memory);
    CHECK(memcmp(job.out, in_batch, bytes) == 0, "token %zu alone", token);
    return true;
}

bool experts_pass(const pd_kernels *kernels, product_trial trial)
{
    arena memory = {.count = 0};
    const bool passed = check_experts(kernels, trial, &memory);
    free_all(&memory);
    return passed;
}
