#include "model/product.h"

#include <string.h>

#include "model/by_input.h"
#include "model/coarse.h"
#include "model/patch.h"

/* The floats of x that a task works on, which stay in the L2 cache unless the layer is deep. */
#define BLOCK_FLOATS ((size_t)1 << 16)
#define FEWEST_ROWS ((size_t)48)
#define MOST_ROWS ((size_t)192)
#define PAGE ((size_t)4096)

static size_t padded_depth(size_t depth)
{
    return pd_parts(depth, PD_DOT_STEP) * PD_DOT_STEP;
}

static size_t row_bytes(const pd_linear *linear)
{
    return linear->depth * pd_dtype_size(linear->dtype);
}

/* Scratch holds the packed rows of x, their sums, and a copy of one panel of weights. */
static size_t scratch_floats(size_t depth, size_t rows)
{
    return (rows + PD_PANEL) * padded_depth(depth) + rows * PD_SUMS_STRIDE;
}

pd_dots pd_pack_rows(const pd_product *product, const pd_kernels *kernels, size_t first_row,
                     size_t rows, float *scratch)
{
    const size_t depth = product->linear.depth;
    const pd_dots job = {.packed = scratch,
                         .x_dtype = product->dtype,
                         .rows = rows,
                         .depth = padded_depth(depth),
                         .dtype = product->linear.dtype,
                         .out = scratch + rows * padded_depth(depth),
                         .out_stride = PD_SUMS_STRIDE};
    kernels->pack(&job, pd_row_of_x(product, first_row), depth);
    return job;
}

/* For weights that the kernel cannot read in place: it gets a whole panel of padded copies. Their
 * sums start at `place`. */
static void add_copies(const pd_linear *linear, const pd_kernels *kernels, pd_dots job,
                       const size_t outputs[PD_PANEL], size_t place)
{
    char *copies = (char *)(job.out + job.rows * PD_SUMS_STRIDE);
    const size_t bytes = row_bytes(linear);
    job.stride = job.depth * pd_dtype_size(linear->dtype);
    for (size_t i = 0; i < PD_PANEL; i++) {
        memcpy(copies + i * job.stride, linear->weight + outputs[i] * bytes, bytes);
        memset(copies + i * job.stride + bytes, 0, job.stride - bytes);
    }
    job.weights = job.ahead = copies;
    job.outputs = PD_PANEL;
    job.out += place;
    kernels->dots(&job);
}

/* Has the CPU find all pages of a slab at once. One by one, each search would stall the tiles. With
 * few rows, memory sets the pace, and this would only hold it up. */
static void touch_pages(const pd_dots *job)
{
    for (size_t at = 0; job->rows > 2 && at < job->outputs * job->stride; at += PAGE) {
        __builtin_prefetch(job->weights + at, 0, 2);
    }
}

void pd_add_slab(const pd_linear *linear, const pd_kernels *kernels, pd_dots job, size_t first,
                 size_t count, size_t next)
{
    const size_t in_place = linear->depth == job.depth ? count / PD_PANEL * PD_PANEL : 0;
    if (in_place) {
        job.stride = row_bytes(linear);
        job.weights = linear->weight + first * job.stride;
        job.ahead = linear->weight + next * job.stride;
        job.outputs = in_place;
        touch_pages(&job);
        kernels->dots(&job);
    }
    for (size_t place = in_place; place < count; place += PD_PANEL) {
        size_t outputs[PD_PANEL];
        for (size_t i = 0; i < PD_PANEL; i++) {
            outputs[i] = first + pd_min_size(place + i, count - 1);
        }
        add_copies(linear, kernels, job, outputs, place);
    }
}

static void multiply(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_product *product = (const pd_product *)work;
    const pd_linear *linear = &product->linear;
    pd_dots job = {.packed = NULL};
    size_t packed_row = 0;
    size_t task;
    bool has_task = pd_next_task(work, &task);
    while (has_task) {
        const pd_patch whole = pd_patch_of(product, task);
        if (!job.packed || whole.first_row != packed_row) {
            job = pd_pack_rows(product, kernels, whole.first_row, whole.rows, scratch);
            packed_row = whole.first_row;
        }
        const size_t end = whole.first + whole.count;
        for (pd_patch slab = whole; slab.first < end; slab.first += PD_SLAB) {
            slab.count = pd_min_size(PD_SLAB, end - slab.first);
            size_t next = slab.first + slab.count;
            if (next == end) { /* take the next task now, so that its weights are fetched in time */
                has_task = pd_next_task(work, &task);
                next = has_task ? pd_patch_of(product, task).first : slab.first;
            }
            pd_start_sums(product, kernels, slab, job.out, PD_SUMS_STRIDE);
            pd_add_slab(linear, kernels, job, slab.first, slab.count, next);
            pd_store_sums(product, kernels, slab, job.out, PD_SUMS_STRIDE);
        }
    }
}

size_t pd_rows_that_fit(size_t depth)
{
    return pd_min_size(pd_max_size(BLOCK_FLOATS / depth, FEWEST_ROWS), MOST_ROWS);
}

size_t pd_most_product_scratch(size_t depth)
{
    return scratch_floats(depth, pd_rows_that_fit(depth) + PD_ROW_MULTIPLE);
}

static void plan_by_output(pd_product *product, size_t threads)
{
    const pd_linear *linear = &product->linear;
    product->block_rows = pd_even_block(product->rows, pd_rows_that_fit(linear->depth));
    const size_t span = pd_parts(linear->outputs, threads * PD_TASKS_PER_THREAD);
    product->span = pd_parts(span, PD_PANEL) * PD_PANEL;
    product->work = (pd_work){.run = multiply,
                              .scratch_floats = scratch_floats(linear->depth, product->block_rows)};
}

void pd_plan_product(pd_product *product, size_t threads)
{
    const pd_linear *linear = &product->linear;
    if (linear->layout == PD_BY_OUTPUT) {
        plan_by_output(product, threads);
    } else if (linear->layout == PD_BY_INPUT) {
        pd_plan_by_input(product, threads);
    } else {
        pd_plan_coarse_product(product, threads);
    }
    /* Reading a weight takes about as long as eight multiplications. */
    product->work.cost = (product->rows + 8) * linear->depth * linear->outputs;
    product->work.tasks =
        pd_parts(product->rows, product->block_rows) * pd_parts(linear->outputs, product->span);
    product->work.has_equal_tasks = true;
}

size_t pd_product_at_scratch(size_t depth)
{
    return scratch_floats(depth, 1);
}

static void fetch_row(const pd_linear *linear, size_t output)
{
    for (size_t at = 0; at < row_bytes(linear); at += 64) {
        __builtin_prefetch(linear->weight + output * row_bytes(linear) + at, 0, 2);
    }
}

void pd_product_at(const pd_product *product, const pd_kernels *kernels, size_t row,
                   const int32_t *outputs, size_t count, float *scratch, float *out)
{
    const pd_linear *linear = &product->linear;
    const pd_dots job = pd_pack_rows(product, kernels, row, 1, scratch);
    for (size_t first = 0; first < count; first += PD_PANEL) {
        size_t panel[PD_PANEL];
        for (size_t i = 0; i < PD_PANEL; i++) {
            panel[i] = (size_t)outputs[pd_min_size(first + i, count - 1)];
            const pd_patch one = {.rows = 1, .first = panel[i], .count = 1};
            pd_start_sums(product, kernels, one, job.out + i, PD_SUMS_STRIDE);
            if (first + PD_PANEL + i < count) {
                fetch_row(linear, (size_t)outputs[first + PD_PANEL + i]);
            }
        }
        add_copies(linear, kernels, job, panel, 0);
        float stored[PD_PANEL];
        pd_round_through(stored, product->dtype, kernels, job.out, PD_PANEL);
        memcpy(out + first, job.out, pd_min_size(count - first, PD_PANEL) * sizeof *out);
    }
}
