#include "model/pointwise.h"

#include <math.h>
#include <string.h>

void pd_apply_function(pd_activation_function function, const pd_kernels *kernels, float *values,
                       size_t count)
{
    if (function.kind == PD_SIGMOID_GATE) {
        kernels->gate(values, count, function.linear, function.cubic);
    } else if (function.kind == PD_EXACT_GELU) {
        kernels->gelu(values, count);
    } else if (function.kind == PD_SIGMOID) {
        kernels->sigmoid(values, count);
    } else if (function.kind == PD_SOFTPLUS) {
        kernels->softplus(values, count);
    } else if (function.kind == PD_TANH) {
        kernels->tanh(values, count);
    } else {
        for (size_t i = 0; i < count; i++) {
            values[i] = values[i] < 0 ? 0 : values[i]; /* which keeps a NaN */
        }
    }
}

static void multiply_each(float *restrict values, const float *restrict factors, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        values[i] *= factors[i];
    }
}

static void add_each(float *restrict values, const float *restrict terms, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        values[i] += terms[i];
    }
}

static void activate(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_activation *job = (const pd_activation *)work;
    float *values = scratch;
    float *factors = scratch + PD_TILE;
    for (size_t task; pd_next_task(work, &task);) {
        const size_t offset = task * PD_TILE * pd_dtype_size(job->dtype);
        const size_t count = pd_min_size(PD_TILE, job->count - task * PD_TILE);
        kernels->widen(job->x + offset, job->dtype, count, values);
        pd_apply_function(job->function, kernels, values, count);
        if (job->factors) {
            kernels->widen(job->factors + offset, job->dtype, count, factors);
            multiply_each(values, factors, count);
        }
        kernels->narrow(values, count, job->dtype, job->out + offset);
    }
}

void pd_plan_activation(pd_activation *activation)
{
    activation->work = (pd_work){.run = activate,
                                 .scratch_floats = 2 * PD_TILE,
                                 .cost = 24 * activation->count,
                                 .tasks = pd_parts(activation->count, PD_TILE)};
}

static float sum_of_lanes(const float *sums)
{
    float total = 0;
    for (size_t i = 0; i < PD_LINE; i++) {
        total += sums[i];
    }
    return total;
}

/* This and the next function take values that have zeros up to a whole line. */
static void subtract_mean(float *values, size_t count)
{
    float sums[PD_LINE] = {0};
    for (size_t line = 0; line < count; line += PD_LINE) {
        for (size_t i = 0; i < PD_LINE; i++) {
            sums[i] += values[line + i];
        }
    }
    const float mean = sum_of_lanes(sums) / (float)count;
    for (size_t i = 0; i < count; i++) {
        values[i] -= mean;
    }
}

static void divide_by_rms(float *values, size_t count, float epsilon)
{
    float sums[PD_LINE] = {0};
    for (size_t line = 0; line < count; line += PD_LINE) {
        for (size_t i = 0; i < PD_LINE; i++) {
            sums[i] += values[line + i] * values[line + i];
        }
    }
    const float scale = 1 / sqrtf(sum_of_lanes(sums) / (float)count + epsilon);
    for (size_t i = 0; i < count; i++) {
        values[i] *= scale;
    }
}

static size_t rows_in_a_task(size_t width)
{
    return pd_parts(2 * PD_TILE, width);
}

/* Writes the factors of each group, in whole lines. */
static void widen_weight(const pd_norm *job, const pd_kernels *kernels, float *factors)
{
    const size_t stride = job->width * pd_dtype_size(job->weight_dtype);
    for (size_t group = 0; group < job->groups; group++, factors += pd_whole_lines(job->width)) {
        kernels->widen(job->weight + group * stride, job->weight_dtype, job->width, factors);
        for (size_t i = 0; job->kind == PD_NORM_ZERO_CENTRED && i < job->width; i++) {
            factors[i] += 1;
        }
    }
}

/* `room` holds a row in whole lines. */
static void apply_gate(const pd_norm *job, const pd_kernels *kernels, size_t row, float *values,
                       float *room)
{
    const size_t stride = job->width * pd_dtype_size(job->gate_dtype);
    kernels->widen(job->gate + row * stride, job->gate_dtype, job->width, room);
    pd_apply_function(job->function, kernels, room, job->width);
    multiply_each(values, room, job->width);
}

/* `values` has room for two rows in whole lines. */
static void normalize_row(const pd_norm *job, const pd_kernels *kernels, size_t row,
                          const float *factors, float *values)
{
    const size_t width = job->width;
    const size_t offset = row * width * pd_dtype_size(job->dtype);
    const bool rounds_early =
        job->dtype != PD_FLOAT32 && job->kind != PD_NORM_PLAIN && job->kind != PD_NORM_ZERO_CENTRED;
    float *room = values + pd_whole_lines(width);
    kernels->widen(job->x + offset, job->dtype, width, values);
    if (job->gate && job->kind == PD_GATE_THEN_NORM) {
        apply_gate(job, kernels, row, values, room);
    }
    divide_by_rms(values, width, job->epsilon);
    if (rounds_early) {
        pd_round_through(room, job->dtype, kernels, values, width);
    }
    if (job->weight) {
        multiply_each(values, factors + row % job->groups * pd_whole_lines(width), width);
    }
    if (job->gate && job->kind == PD_NORM_THEN_GATE) {
        if (rounds_early) {
            pd_round_through(room, job->dtype, kernels, values, width);
        }
        apply_gate(job, kernels, row, values, room);
    }
    kernels->narrow(values, width, job->dtype, job->out + offset);
}

static void normalize(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_norm *job = (const pd_norm *)work;
    const size_t task_rows = rows_in_a_task(job->width);
    float *factors = scratch + 2 * pd_whole_lines(job->width);
    if (job->weight) {
        widen_weight(job, kernels, factors);
    }
    for (size_t task; pd_next_task(work, &task);) {
        const size_t end = pd_min_size((task + 1) * task_rows, job->rows);
        for (size_t row = task * task_rows; row < end; row++) {
            normalize_row(job, kernels, row, factors, scratch);
        }
    }
}

void pd_plan_norm(pd_norm *norm)
{
    norm->work = (pd_work){.run = normalize,
                           .scratch_floats = (2 + norm->groups) * pd_whole_lines(norm->width),
                           .cost = (norm->gate ? 40 : 16) * norm->rows * norm->width,
                           .tasks = pd_parts(norm->rows, rows_in_a_task(norm->width))};
}

/* A norm whose weights are in float32. */
typedef struct {
    const float *weight, *bias;
    size_t width;
    float epsilon;
    bool centres;
} wide_norm;

/* `room` holds two rows in whole lines. */
static wide_norm widen_norm(pd_norm_weights norm, pd_dtype dtype, size_t width,
                            const pd_kernels *kernels, float *room)
{
    wide_norm wide = {.width = width, .epsilon = norm.epsilon, .centres = norm.centres};
    if (norm.weight) {
        kernels->widen(norm.weight, dtype, width, room);
        wide.weight = room;
    }
    if (norm.bias) {
        kernels->widen(norm.bias, dtype, width, room + pd_whole_lines(width));
        wide.bias = room + pd_whole_lines(width);
    }
    return wide;
}

static void apply_norm(const wide_norm *norm, float *values)
{
    if (!norm->weight) {
        return;
    }
    if (norm->centres) {
        subtract_mean(values, norm->width);
    }
    divide_by_rms(values, norm->width, norm->epsilon);
    multiply_each(values, norm->weight, norm->width);
    if (norm->bias) {
        add_each(values, norm->bias, norm->width);
    }
}

static void add_and_normalize(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_residual_norm *job = (const pd_residual_norm *)work;
    const size_t width = job->width;
    const size_t stride = width * pd_dtype_size(job->dtype);
    float *values = scratch;
    const wide_norm norm =
        widen_norm(job->norm, job->dtype, width, kernels, scratch + pd_whole_lines(width));
    for (size_t task; pd_next_task(work, &task);) {
        const size_t end = pd_min_size((task + 1) * rows_in_a_task(width), job->rows);
        for (size_t row = task * rows_in_a_task(width); row < end; row++) {
            float *residual = job->residual + row * pd_whole_lines(width);
            kernels->widen(job->update + row * stride, job->dtype, width, values);
            if (!job->starts) {
                add_each(values, residual, width);
            }
            if (!job->keeps_norm) {
                memcpy(residual, values, width * sizeof *values);
            }
            apply_norm(&norm, values);
            if (job->keeps_norm) {
                memcpy(residual, values, width * sizeof *values);
            }
            kernels->narrow(values, width, job->dtype, job->out + row * stride);
        }
    }
}

void pd_plan_residual_norm(pd_residual_norm *job)
{
    job->work = (pd_work){.run = add_and_normalize,
                          .scratch_floats = 3 * pd_whole_lines(job->width),
                          .cost = 24 * job->rows * job->width,
                          .tasks = pd_parts(job->rows, rows_in_a_task(job->width))};
}

static void rotate(float *restrict values, const float *restrict cos, const float *restrict sin,
                   size_t half)
{
    for (size_t i = 0; i < half; i++) {
        const float a = values[i];
        const float b = values[half + i];
        values[i] = a * cos[i] - b * sin[i];
        values[half + i] = b * cos[half + i] + a * sin[half + i];
    }
}

/* Takes one query or key of a token through its norm and its rotation. `to` may be `from`. */
static void prepare_vector(const pd_head_preparation *job, const pd_kernels *kernels,
                           const wide_norm *norm, size_t token, const char *from, char *to,
                           float *values)
{
    kernels->widen(from, job->dtype, job->size, values);
    apply_norm(norm, values);
    if (job->cos) {
        rotate(values, job->cos + token * job->size, job->sin + token * job->size, job->size / 2);
    }
    kernels->narrow(values, job->size, job->dtype, to);
}

static size_t values_of_a_token(const pd_head_preparation *job)
{
    return (job->heads + 2 * job->pool_heads) * job->size;
}

static void prepare_heads(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_head_preparation *job = (const pd_head_preparation *)work;
    const size_t row = pd_whole_lines(job->size);
    const wide_norm query_norm =
        widen_norm(job->query_norm, job->dtype, job->size, kernels, scratch + row);
    const wide_norm key_norm =
        widen_norm(job->key_norm, job->dtype, job->size, kernels, scratch + 3 * row);
    const bool changes_queries = job->cos || query_norm.weight;
    const size_t task_tokens = rows_in_a_task(values_of_a_token(job));
    for (size_t task; pd_next_task(work, &task);) {
        const size_t end = pd_min_size((task + 1) * task_tokens, job->tokens);
        for (size_t t = task * task_tokens; t < end; t++) {
            for (size_t head = 0; changes_queries && head < job->heads; head++) {
                char *query = pd_vector_of(job->queries, head, t);
                prepare_vector(job, kernels, &query_norm, t, query, query, scratch);
            }
            const size_t slot = (size_t)job->token_slots[t];
            for (size_t head = 0; head < job->pool_heads; head++) {
                prepare_vector(job, kernels, &key_norm, t, pd_vector_of(job->keys, head, t),
                               pd_vector_of(job->key_pool, head, slot), scratch);
                memcpy(pd_vector_of(job->value_pool, head, slot),
                       pd_vector_of(job->values, head, t), job->size * pd_dtype_size(job->dtype));
            }
        }
    }
}

void pd_plan_head_preparation(pd_head_preparation *job)
{
    job->work = (pd_work){.run = prepare_heads,
                          .scratch_floats = 5 * pd_whole_lines(job->size),
                          .cost = 24 * job->tokens * values_of_a_token(job),
                          .tasks = pd_parts(job->tokens, rows_in_a_task(values_of_a_token(job)))};
}
