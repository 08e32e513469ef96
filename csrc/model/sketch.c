#include "model/sketch.h"

#include <math.h>
#include <string.h>

#define TASK_TOKENS ((size_t)512)
/* Covers the rounding of a sum of squares, and of the few operations that use its root. */
#define ROOM 1.001F
/* Covers squares that underflow. */
#define LEAST_LENGTH 1e-19F
/* Covers products that underflow. */
#define LEAST_ERROR 1e-30
/* A finite length is under 2e19, so with a state this long no sum of a finite bias overflows. */
#define LONGEST_STATE 1e10

static double product_error(size_t depth)
{
    return ((double)depth / 3 + 32) * 0x1p-24;
}

static size_t sheet_size(size_t depth)
{
    return sizeof(pd_sheet) + PD_LINE * pd_round_up(depth);
}

size_t pd_sketch_size(size_t outputs, size_t depth)
{
    return pd_parts(outputs, PD_LINE) * sheet_size(depth);
}

static pd_sheet *sheet_of(const pd_sketch *sketch, size_t token)
{
    return (pd_sheet *)(sketch->sheets + token / PD_LINE * sheet_size(sketch->layer.linear.depth));
}

static void sketch_token(const pd_sketch *sketch, const pd_kernels *kernels, size_t place,
                         float *values)
{
    const pd_product *layer = &sketch->layer;
    const size_t token = pd_min_size(place, layer->linear.outputs - 1);
    const size_t size = pd_dtype_size(layer->linear.dtype);
    float bias[PD_LINE] = {0};
    if (layer->linear.bias) {
        kernels->widen(layer->linear.bias + token * size, layer->linear.dtype, 1, bias);
    }
    kernels->widen(layer->linear.weight + token * layer->linear.depth * size, layer->linear.dtype,
                   layer->linear.depth, values);
    pd_sheet *sheet = sheet_of(sketch, place);
    const size_t lane = place % PD_LINE;
    const pd_rounding job = {values, sketch->mean, sketch->scales, pd_round_up(layer->linear.depth),
                             sheet->words + lane};
    const pd_rounded found = kernels->to_bytes(&job);
    sheet->step[lane] = found.step;
    sheet->size[lane] = found.size * ROOM + LEAST_LENGTH;
    /* w and dw were themselves rounded, by under 5 * 2^-24 |w| together. */
    sheet->loss[lane] = found.loss * ROOM + LEAST_LENGTH + 0x1p-21F * sheet->size[lane];
    sheet->norm[lane] = found.norm * ROOM + LEAST_LENGTH;
    /* A bias of -inf gives just that. */
    sheet->rest[lane] =
        bias[0] == -INFINITY
            ? 0
            : (float)(2 * ROOM * product_error(layer->linear.depth)) * fabsf(bias[0]);
}

static void sketch_tokens(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_sketch *sketch = ((const pd_sketching *)work)->sketch;
    memset(scratch, 0, work->scratch_floats * sizeof *scratch);
    for (size_t task; pd_next_task(work, &task);) {
        const size_t end =
            pd_min_size((task + 1) * TASK_TOKENS, pd_whole_lines(sketch->layer.linear.outputs));
        for (size_t place = task * TASK_TOKENS; place < end; place++) {
            sketch_token(sketch, kernels, place, scratch);
        }
    }
}

void pd_plan_sketching(pd_sketching *job)
{
    const pd_product *layer = &job->sketch->layer;
    job->work = (pd_work){.run = sketch_tokens,
                          .scratch_floats = pd_round_up(layer->linear.depth),
                          .cost = 16 * layer->linear.depth * layer->linear.outputs,
                          .tasks = pd_parts(layer->linear.outputs, TASK_TOKENS)};
}

static double scaled(const pd_sketch *sketch, const float *hidden, const float *typical,
                     size_t column)
{
    return column < sketch->layer.linear.depth
               ? ((double)hidden[column] - typical[column]) / sketch->scales[column]
               : 0;
}

static float rounded_up(double length)
{
    return (float)(length * ROOM + LEAST_ERROR);
}

bool pd_round_state(const pd_sketch *sketch, const float *hidden, const float *typical,
                    int16_t *values, pd_state *state)
{
    const size_t depth = sketch->layer.linear.depth;
    double squares[2] = {0, 0};
    double peak = 0;
    double total = 0;
    double shift = 0;
    double shift_size = 0;
    for (size_t i = 0; i < depth; i++) {
        const double size = fabs(scaled(sketch, hidden, typical, i));
        const double term = ((double)hidden[i] - typical[i]) * sketch->mean[i];
        squares[0] += (double)hidden[i] * hidden[i];
        squares[1] += (double)typical[i] * typical[i];
        peak = size > peak ? size : peak;
        total += size;
        shift += term;
        shift_size += fabs(term);
    }
    const double lengths = sqrt(squares[0]) + sqrt(squares[1]);
    if (!(lengths <= LONGEST_STATE && total + shift_size <= 1e30)) {
        return false;
    }
    /* Each value fits 16 bits, and their sum with bytes of up to 127 fits 32. */
    const float step = (float)fmax(fmax(peak / 32000, total / 1.6e7), LEAST_ERROR);
    double kept = 0;
    double lost = 0;
    uint32_t sum = 0;
    for (size_t i = 0; i < pd_round_up(depth); i++) {
        static const size_t bytes[] = {0, 2, 1, 3};
        const double value = scaled(sketch, hidden, typical, pd_column_of(i / 4, bytes[i % 4]));
        values[i] = (int16_t)(value / step + copysign(0.5, value));
        const double near = values[i] * (double)step;
        kept += near * near;
        lost += (value - near) * (value - near);
        sum += (uint32_t)values[i];
    }
    /* The powers of two cover the rounding of h'.w', of the shift, and of their sum. */
    *state = (pd_state){.values = values,
                        .offset = 128 * sum,
                        .step = step,
                        .shift = (float)shift,
                        .by_loss = rounded_up(sqrt(kept)),
                        .by_size = rounded_up(sqrt(lost) + 0x1p-19 * sqrt(kept)),
                        .by_norm = rounded_up(product_error(depth) * lengths),
                        .rest = rounded_up(0x1p-21 * shift_size)};
    return true;
}

static void bound_tokens(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_bounding *job = (const pd_bounding *)work;
    const pd_product *layer = &job->sketch->layer;
    const size_t stride = pd_round_up(layer->linear.outputs);
    for (size_t task; pd_next_task(work, &task);) {
        const size_t first = task * TASK_TOKENS;
        const size_t end = pd_min_size(first + TASK_TOKENS, pd_whole_lines(layer->linear.outputs));
        for (size_t token = first; token < end; token += PD_LINE) {
            const pd_estimates line = {.sheet = sheet_of(job->sketch, token),
                                       .ahead = token + PD_LINE < layer->linear.outputs
                                                    ? sheet_size(layer->linear.depth)
                                                    : 0,
                                       .depth = pd_round_up(layer->linear.depth),
                                       .centre = job->centre + token,
                                       .states = job->states,
                                       .rows = job->rows,
                                       .upper = job->upper + token,
                                       .lower = job->lower + token,
                                       .stride = stride};
            kernels->estimate(&line);
        }
        /* Rounding keeps order, so the bounds of a rounded logit are the rounded bounds. */
        for (size_t row = 0; row < job->rows && layer->dtype != PD_FLOAT32; row++) {
            pd_round_through(scratch, layer->dtype, kernels, job->upper + row * stride + first,
                             end - first);
            pd_round_through(scratch, layer->dtype, kernels, job->lower + row * stride + first,
                             end - first);
        }
    }
}

void pd_plan_bounding(pd_bounding *job)
{
    const pd_product *layer = &job->sketch->layer;
    job->work = (pd_work){.run = bound_tokens,
                          .scratch_floats = TASK_TOKENS,
                          .cost = (job->rows / 2 + 2) * layer->linear.depth * layer->linear.outputs,
                          .tasks = pd_parts(layer->linear.outputs, TASK_TOKENS)};
}
