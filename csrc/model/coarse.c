#include "model/coarse.h"

#include <string.h>

#include "model/patch.h"

/* The rows whose rounded inputs are held at once. */
#define BLOCK_ROWS ((size_t)8)

static size_t groups_of(const pd_linear *linear)
{
    return pd_parts(linear->depth, PD_GROUP);
}

static size_t plane_of(const pd_linear *linear)
{
    return pd_whole_lines(linear->outputs) * groups_of(linear);
}

size_t pd_coarse_size(const pd_linear *linear)
{
    return plane_of(linear) * (PD_PLANES * sizeof(uint32_t) + sizeof(uint16_t));
}

/* The part of a layer's copy from one group on, for the line of outputs that starts at `first`. */
static pd_nibbles nibbles_at(const pd_linear *linear, const char *copy, size_t first, size_t group)
{
    const size_t plane = plane_of(linear);
    const size_t place = first * groups_of(linear) + group * PD_LINE;
    uint32_t *words = (uint32_t *)copy;
    return (pd_nibbles){words + place, plane, (uint16_t *)(words + PD_PLANES * plane) + place};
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
                                input_stride, nibbles_at(linear, job->copy, first, group));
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

static void multiply(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_product *product = (const pd_product *)work;
    const size_t depth = product->linear.depth;
    const size_t groups = groups_of(&product->linear);
    float *wide = scratch;
    pd_bytes *rounded = (pd_bytes *)(scratch + groups * PD_GROUP);
    memset(wide + (groups - 1) * PD_GROUP, 0, PD_GROUP * sizeof *wide);
    size_t rounded_row = SIZE_MAX;
    for (size_t task; pd_next_task(work, &task);) {
        const pd_patch whole = pd_patch_of(product, task);
        for (size_t r = 0; r < whole.rows && whole.first_row != rounded_row; r++) {
            kernels->widen(pd_row_of_x(product, whole.first_row + r), product->dtype, depth, wide);
            kernels->to_groups(wide, groups, rounded + r * groups);
        }
        rounded_row = whole.first_row;
        const size_t end = whole.first + whole.count;
        for (pd_patch line = whole; line.first < end; line.first += PD_LINE) {
            float sums[BLOCK_ROWS * PD_LINE];
            const pd_nibbles weights =
                nibbles_at(&product->linear, product->linear.weight, line.first, 0);
            line.count = pd_min_size(PD_LINE, end - line.first);
            pd_start_sums(product, kernels, line, sums, PD_LINE);
            for (size_t r = 0; r < line.rows; r++) {
                kernels->nibble_dots(weights, rounded + r * groups, groups, sums + r * PD_LINE);
            }
            pd_store_sums(product, kernels, line, sums, PD_LINE);
        }
    }
}

void pd_plan_coarse_product(pd_product *product, size_t threads)
{
    const pd_linear *linear = &product->linear;
    product->block_rows = pd_min_size(product->rows, BLOCK_ROWS);
    product->span = pd_whole_lines(pd_parts(linear->outputs, threads * PD_TASKS_PER_THREAD));
    const size_t group_floats = PD_GROUP + product->block_rows * sizeof(pd_bytes) / sizeof(float);
    product->work = (pd_work){.run = multiply, .scratch_floats = groups_of(linear) * group_floats};
}
