#include "model/product.h"

#include <string.h>

#include "model/coarse.h"

/* The floats of x that a task works on, which stay in the L2 cache. */
#define BLOCK_FLOATS ((size_t)1 << 16)
#define FEWEST_ROWS ((size_t)24)
#define MOST_ROWS ((size_t)192)
#define ROW_MULTIPLE ((size_t)6) /* whole tiles on every instruction set */
/* Up to this many rows, a transposed weight is read in thin strips, at the speed of memory. */
#define FEW_ROWS ((size_t)48)
#define TASKS_PER_THREAD ((size_t)4)
/* The outputs whose sums are held at once. */
#define SLAB ((size_t)64)
/* A transposed weight is read in strips of this many lines, each of which memory streams. */
#define STRIP_LINES ((size_t)64)
#define STRIP_WIDTH ((size_t)256)
#define THIN_LINES ((size_t)16)
#define LINES_IN_PLACE ((size_t)8)
#define THIN_WIDTH ((size_t)2048)

typedef struct {
    const pd_product *product;
    const pd_kernels *kernels;
    float *x, *sums, *copy;
    size_t first_row, rows, x_stride;
    size_t first, count, sums_stride; /* of the outputs in `sums` */
} block;

/* Rows whose distance is an odd number of lines do not compete for one set of the cache. */
static size_t spread_out(size_t count)
{
    return (pd_parts(count, PD_LINE) | 1) * PD_LINE;
}

static bool is_by_input(const pd_product *product)
{
    return product->linear.layout == PD_BY_INPUT;
}

static size_t slab_of(const pd_product *product)
{
    if (!is_by_input(product)) {
        return SLAB;
    }
    return product->block_rows <= FEW_ROWS ? THIN_WIDTH : STRIP_WIDTH;
}

/* The depth that one call of the kernel takes. */
static size_t piece_of(const pd_product *product)
{
    return pd_whole_lines(
        pd_parts(product->linear.depth, pd_parts(product->linear.depth, PD_DEPTH)));
}

static void add_dots(const block *part)
{
    const pd_product *product = part->product;
    const size_t size = pd_dtype_size(product->linear.dtype);
    const size_t stride = product->linear.depth * size;
    const size_t piece = piece_of(product);
    for (size_t from = 0; from < product->linear.depth; from += piece) {
        const size_t depth = pd_min_size(piece, product->linear.depth - from);
        for (size_t o = 0; o < part->count; o += PD_PANEL) {
            const size_t panel = pd_min_size(PD_PANEL, part->count - o);
            const size_t offset = (part->first + o) * stride + from * size;
            size_t next = offset + PD_PANEL * stride;
            if (o + PD_PANEL >= part->count) {
                next = from + piece < product->linear.depth ? offset - o * stride + piece * size
                                                            : next - from * size;
            }
            const bool more = next + 2 * PD_PANEL * stride < product->linear.outputs * stride;
            pd_dots job = {.x = part->x + from,
                           .rows = part->rows,
                           .x_stride = part->x_stride,
                           .depth = pd_whole_lines(depth),
                           .weights = product->linear.weight + offset,
                           .stride = stride,
                           .dtype = product->linear.dtype,
                           .wide = part->copy,
                           .out = part->sums + o,
                           .out_stride = part->sums_stride,
                           .ahead = product->linear.weight + (more ? next : 0),
                           .ahead_stride = more ? stride : 0,
                           .ahead_size = more ? size : 0};
            if (depth < job.depth || panel < PD_PANEL) {
                for (size_t i = 0; i < PD_PANEL; i++) {
                    const char *row = job.weights + pd_min_size(i, panel - 1) * stride;
                    part->kernels->widen(row, product->linear.dtype, depth,
                                         part->copy + i * PD_WIDE_STRIDE);
                }
                job.weights = (const char *)part->copy;
                job.stride = PD_WIDE_STRIDE * sizeof(float);
                job.dtype = PD_FLOAT32;
            }
            part->kernels->dots(&job);
        }
    }
}

static void add_lines(const block *part)
{
    const pd_product *product = part->product;
    const size_t size = pd_dtype_size(product->linear.dtype);
    const size_t stride = product->linear.outputs * size;
    const char *weights = product->linear.weight + part->first * size;
    const bool few = product->block_rows <= FEW_ROWS;
    const bool in_place = part->rows <= ROW_MULTIPLE && product->linear.dtype == PD_FLOAT32 &&
                          part->count % PD_LINE == 0;
    const size_t strip = in_place ? LINES_IN_PLACE : few ? THIN_LINES : STRIP_LINES;
    const void *lines[STRIP_LINES];
    for (size_t from = 0; from < product->linear.depth; from += strip) {
        const size_t next = pd_min_size(from + strip, product->linear.depth);
        const pd_mix job = {
            .x = part->x + from,
            .rows = part->rows,
            .x_stride = part->x_stride,
            .x_step = 1,
            .depth = next - from,
            .lines = lines,
            .width = pd_whole_lines(part->count),
            .out = part->sums,
            .out_stride = part->sums_stride,
            .ahead = weights + next % product->linear.depth * stride,
            .ahead_lines = in_place ? 0 : pd_min_size(strip, product->linear.depth - next),
            .ahead_bytes = part->count * size,
            .ahead_stride = stride,
            .follows = in_place && next + strip <= product->linear.depth ? strip * stride : 0};
        for (size_t k = 0; k < job.depth; k++) {
            lines[k] = weights + (from + k) * stride;
            if (!in_place) {
                float *copy = part->copy + k * part->sums_stride;
                part->kernels->widen(lines[k], product->linear.dtype, part->count, copy);
                lines[k] = copy;
            }
        }
        part->kernels->mix(&job);
    }
}

static void compute_slab(const block *part)
{
    const pd_product *product = part->product;
    const size_t size = pd_dtype_size(product->dtype);
    for (size_t r = 0; r < part->rows; r++) {
        float *sums = part->sums + r * part->sums_stride;
        if (product->linear.bias) {
            const char *bias =
                product->linear.bias + part->first * pd_dtype_size(product->linear.dtype);
            part->kernels->widen(bias, product->linear.dtype, part->count, sums);
        } else {
            memset(sums, 0, pd_whole_lines(part->count) * sizeof *sums);
        }
    }
    (is_by_input(product) ? add_lines : add_dots)(part);
    for (size_t r = 0; r < part->rows; r++) {
        char *out =
            product->out + ((part->first_row + r) * product->linear.outputs + part->first) * size;
        part->kernels->narrow(part->sums + r * part->sums_stride, part->count, product->dtype, out);
    }
}

static void multiply(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_product *product = (const pd_product *)work;
    const size_t slab = slab_of(product);
    const size_t spans = pd_parts(product->linear.outputs, product->span);
    block part = {product, kernels, scratch, .x_stride = spread_out(product->linear.depth),
                  .sums_stride = spread_out(slab)};
    part.sums = part.x + product->block_rows * part.x_stride;
    part.copy = part.sums + product->block_rows * part.sums_stride;
    for (size_t task; pd_next_task(work, &task);) {
        if (!part.rows || part.first_row != task / spans * product->block_rows) {
            part.first_row = task / spans * product->block_rows;
            part.rows = pd_min_size(product->block_rows, product->rows - part.first_row);
            const size_t stride = product->linear.depth * pd_dtype_size(product->dtype);
            for (size_t r = 0; r < part.rows; r++) {
                kernels->widen(product->x + (part.first_row + r) * stride, product->dtype,
                               product->linear.depth, part.x + r * part.x_stride);
            }
        }
        const size_t end = pd_min_size((task % spans + 1) * product->span, product->linear.outputs);
        for (part.first = task % spans * product->span; part.first < end; part.first += slab) {
            part.count = pd_min_size(slab, end - part.first);
            compute_slab(&part);
        }
    }
}

static size_t rows_that_fit(size_t depth)
{
    return pd_min_size(pd_max_size(BLOCK_FLOATS / depth, FEWEST_ROWS), MOST_ROWS);
}

size_t pd_most_product_scratch(size_t depth)
{
    return (rows_that_fit(depth) + ROW_MULTIPLE) * (spread_out(depth) + spread_out(SLAB)) +
           PD_PANEL_FLOATS;
}

void pd_plan_product(pd_product *product, size_t threads)
{
    if (product->linear.layout == PD_COARSE) {
        pd_plan_coarse_product(product, threads);
        return;
    }
    const size_t fit = is_by_input(product) ? MOST_ROWS : rows_that_fit(product->linear.depth);
    const size_t even = pd_parts(product->rows, pd_parts(product->rows, fit));
    product->block_rows = pd_parts(even, ROW_MULTIPLE) * ROW_MULTIPLE;
    const size_t blocks = pd_parts(product->rows, product->block_rows);

    const size_t slab = slab_of(product);
    const size_t spans = slab == THIN_WIDTH ? threads : threads * TASKS_PER_THREAD;
    const size_t unit = is_by_input(product) ? 4 * PD_LINE : PD_PANEL;
    product->span = pd_parts(pd_parts(product->linear.outputs, spans), unit) * unit;

    const size_t lines = slab == THIN_WIDTH ? THIN_LINES : STRIP_LINES;
    const size_t copy = is_by_input(product) ? lines * spread_out(slab) : PD_PANEL_FLOATS;
    product->work = (pd_work){
        .run = multiply,
        .scratch_floats =
            product->block_rows * (spread_out(product->linear.depth) + spread_out(slab)) + copy,
        /* Reading a weight takes about as long as eight multiplications. */
        .cost = (product->rows + 8) * product->linear.depth * product->linear.outputs,
        .tasks = blocks * pd_parts(product->linear.outputs, product->span),
        .has_equal_tasks = true};
}

static void panel_at(const pd_product *product, const pd_kernels *kernels, const float *x,
                     const int32_t *outputs, size_t count, float *scratch, float *sums)
{
    const pd_dtype dtype = product->linear.dtype;
    const size_t size = pd_dtype_size(dtype);
    const size_t stride = product->linear.depth * size;
    const size_t piece = piece_of(product);
    for (size_t i = 0; product->linear.bias && i < pd_min_size(count, PD_PANEL); i++) {
        kernels->widen(product->linear.bias + (size_t)outputs[i] * size, dtype, 1, scratch);
        sums[i] = scratch[0];
    }
    for (size_t from = 0; from < product->linear.depth; from += piece) {
        const size_t depth = pd_min_size(piece, product->linear.depth - from);
        const char *weights = product->linear.weight + from * size;
        for (size_t i = 0; i < PD_PANEL; i++) {
            const char *next =
                weights + (size_t)outputs[pd_min_size(i + PD_PANEL, count - 1)] * stride;
            for (size_t at = 0; i + PD_PANEL < count && at < depth * size; at += 64) {
                __builtin_prefetch(next + at, 0, 2);
            }
            kernels->widen(weights + (size_t)outputs[pd_min_size(i, count - 1)] * stride, dtype,
                           depth, scratch + i * PD_WIDE_STRIDE);
        }
        kernels->dots(&(pd_dots){.x = x + from,
                                 .rows = 1,
                                 .depth = pd_whole_lines(depth),
                                 .weights = (const char *)scratch,
                                 .stride = PD_WIDE_STRIDE * sizeof(float),
                                 .dtype = PD_FLOAT32,
                                 .wide = scratch,
                                 .out = sums,
                                 .ahead = (const char *)scratch});
    }
}

void pd_product_at(const pd_product *product, const pd_kernels *kernels, const float *x,
                   const int32_t *outputs, size_t count, float *scratch, float *out)
{
    for (size_t first = 0; first < count; first += PD_PANEL) {
        float sums[PD_LINE] = {0};
        float stored[PD_PANEL];
        panel_at(product, kernels, x, outputs + first, count - first, scratch, sums);
        pd_round_through(stored, product->dtype, kernels, sums, PD_PANEL);
        memcpy(out + first, sums, pd_min_size(count - first, PD_PANEL) * sizeof *out);
    }
}
