#include "model/coarse.h"

#include <string.h>

#define TASKS_PER_THREAD ((size_t)4)
/* The rows whose rounded inputs are held at once. */
#define BLOCK_ROWS ((size_t)8)

static size_t groups_of(const pd_linear *linear)
{
    return pd_parts(linear->depth, PD_GROUP);
}

size_t pd_coarse_size(const pd_linear *linear)
{
    return pd_parts(linear->outputs, PD_LINE) * groups_of(linear) * sizeof(pd_nibbles);
}

/* Rows that are whole groups long, and one line more, so that they do not share a cache set. */
static size_t padded_depth(const pd_linear *linear)
{
    return groups_of(linear) * PD_GROUP + PD_LINE;
}

static void coarsen(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_coarsening *job = (const pd_coarsening *)work;
    const pd_linear *linear = job->linear;
    const size_t size = pd_dtype_size(linear->dtype);
    const size_t groups = groups_of(linear);
    const bool by_output = linear->layout == PD_BY_OUTPUT;
    const size_t output_stride = by_output ? padded_depth(linear) : 1;
    const size_t input_stride = by_output ? 1 : PD_LINE;
    memset(scratch, 0, work->scratch_floats * sizeof *scratch);
    for (size_t line; pd_next_task(work, &line);) {
        const size_t first = line * PD_LINE;
        const size_t count = pd_min_size(PD_LINE, linear->outputs - first);
        if (count < PD_LINE) {
            memset(scratch, 0, work->scratch_floats * sizeof *scratch);
        }
        for (size_t o = 0; by_output && o < count; o++) {
            kernels->widen(linear->weight + (first + o) * linear->depth * size, linear->dtype,
                           linear->depth, scratch + o * output_stride);
        }
        for (size_t k = 0; !by_output && k < linear->depth; k++) {
            kernels->widen(linear->weight + (k * linear->outputs + first) * size, linear->dtype,
                           count, scratch + k * input_stride);
        }
        for (size_t group = 0; group < groups; group++) {
            kernels->to_nibbles(scratch + group * PD_GROUP * input_stride, output_stride,
                                input_stride, job->copy + line * groups + group);
        }
    }
}

void pd_plan_coarsening(pd_coarsening *job)
{
    const pd_linear *linear = job->linear;
    job->work = (pd_work){.run = coarsen,
                          .scratch_floats = PD_LINE * padded_depth(linear),
                          .cost = 32 * linear->depth * linear->outputs,
                          .tasks = pd_parts(linear->outputs, PD_LINE)};
}

/* Rounds some rows of x to bytes, by way of `wide`, which has zeros past the layer's depth. */
static void round_rows(const pd_product *product, const pd_kernels *kernels, size_t first_row,
                       size_t rows, float *wide, pd_bytes *rounded)
{
    const size_t depth = product->linear.depth;
    const size_t groups = groups_of(&product->linear);
    for (size_t r = 0; r < rows; r++) {
        const char *row = product->x + (first_row + r) * depth * pd_dtype_size(product->dtype);
        kernels->widen(row, product->dtype, depth, wide);
        kernels->to_groups(wide, groups, rounded + r * groups);
    }
}

static void compute_line(const pd_product *product, const pd_kernels *kernels, const pd_bytes *x,
                         size_t row, size_t first)
{
    const pd_linear *linear = &product->linear;
    const size_t groups = groups_of(linear);
    const size_t count = pd_min_size(PD_LINE, linear->outputs - first);
    float sums[PD_LINE] = {0};
    if (linear->bias) {
        kernels->widen(linear->bias + first * pd_dtype_size(linear->dtype), linear->dtype, count,
                       sums);
    }
    const pd_nibbles *weights = (const pd_nibbles *)linear->weight + first / PD_LINE * groups;
    kernels->nibble_dots(weights, x, groups, sums);
    char *out = product->out + (row * linear->outputs + first) * pd_dtype_size(product->dtype);
    kernels->narrow(sums, count, product->dtype, out);
}

static void multiply(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_product *product = (const pd_product *)work;
    const size_t outputs = product->linear.outputs;
    const size_t groups = groups_of(&product->linear);
    const size_t spans = pd_parts(outputs, product->span);
    float *wide = scratch;
    pd_bytes *rounded = (pd_bytes *)(scratch + groups * PD_GROUP);
    memset(wide + (groups - 1) * PD_GROUP, 0, PD_GROUP * sizeof *wide);
    size_t first_rounded = SIZE_MAX;
    for (size_t task; pd_next_task(work, &task);) {
        const size_t first_row = task / spans * product->block_rows;
        const size_t rows = pd_min_size(product->block_rows, product->rows - first_row);
        if (first_row != first_rounded) {
            round_rows(product, kernels, first_row, rows, wide, rounded);
            first_rounded = first_row;
        }
        const size_t end = pd_min_size((task % spans + 1) * product->span, outputs);
        for (size_t first = task % spans * product->span; first < end; first += PD_LINE) {
            for (size_t r = 0; r < rows; r++) {
                compute_line(product, kernels, rounded + r * groups, first_row + r, first);
            }
        }
    }
}

void pd_plan_coarse_product(pd_product *product, size_t threads)
{
    const pd_linear *linear = &product->linear;
    product->block_rows = pd_min_size(product->rows, BLOCK_ROWS);
    product->span = pd_whole_lines(pd_parts(linear->outputs, threads * TASKS_PER_THREAD));
    const size_t group_floats = PD_GROUP + product->block_rows * sizeof(pd_bytes) / sizeof(float);
    product->work = (pd_work){.run = multiply,
                              .scratch_floats = groups_of(linear) * group_floats,
                              .cost = (product->rows / 2 + 2) * linear->depth * linear->outputs,
                              .tasks = pd_parts(product->rows, product->block_rows) *
                                       pd_parts(linear->outputs, product->span),
                              .has_equal_tasks = true};
}
