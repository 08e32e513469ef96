#include "model/by_input.h"

#include "model/patch.h"

#define MOST_ROWS ((size_t)192)
/* The weight is read in strips of this many lines, each of which memory streams. */
#define STRIP_LINES ((size_t)64)
#define STRIP_WIDTH ((size_t)256)
/* Up to this many rows the strips are thin and wide, and are read at the speed of memory. */
#define FEW_ROWS ((size_t)48)
#define THIN_LINES ((size_t)16)
#define THIN_WIDTH ((size_t)2048)
#define LINES_IN_PLACE ((size_t)8)

/* A thread's scratch, with the floats between its rows. */
typedef struct {
    float *x, *sums, *copy;
    size_t x_stride, stride;
} buffers;

/* Rows whose distance is an odd number of lines do not compete for one set of the cache. */
static size_t spread_out(size_t count)
{
    return (pd_parts(count, PD_LINE) | 1) * PD_LINE;
}

static bool is_thin(const pd_product *product)
{
    return product->block_rows <= FEW_ROWS;
}

static size_t width_of_strips(const pd_product *product)
{
    return is_thin(product) ? THIN_WIDTH : STRIP_WIDTH;
}

static size_t lines_of_strips(const pd_product *product)
{
    return is_thin(product) ? THIN_LINES : STRIP_LINES;
}

static void add_strips(const pd_product *product, const pd_kernels *kernels, pd_patch patch,
                       const buffers *own)
{
    const pd_linear *linear = &product->linear;
    const size_t size = pd_dtype_size(linear->dtype);
    const size_t stride = linear->outputs * size;
    const char *weights = linear->weight + patch.first * size;
    const bool in_place =
        patch.rows <= PD_ROW_MULTIPLE && linear->dtype == PD_FLOAT32 && patch.count % PD_LINE == 0;
    const size_t strip = in_place ? LINES_IN_PLACE : lines_of_strips(product);
    const void *lines[STRIP_LINES];
    for (size_t from = 0; from < linear->depth; from += strip) {
        const size_t next = pd_min_size(from + strip, linear->depth);
        const pd_mix job = {.x = own->x + from,
                            .rows = patch.rows,
                            .x_stride = own->x_stride,
                            .x_step = 1,
                            .depth = next - from,
                            .lines = lines,
                            .width = pd_whole_lines(patch.count),
                            .out = own->sums,
                            .out_stride = own->stride,
                            .ahead = weights + next % linear->depth * stride,
                            .ahead_lines = in_place ? 0 : pd_min_size(strip, linear->depth - next),
                            .ahead_bytes = patch.count * size,
                            .ahead_stride = stride,
                            .follows =
                                in_place && next + strip <= linear->depth ? strip * stride : 0};
        for (size_t k = 0; k < job.depth; k++) {
            lines[k] = weights + (from + k) * stride;
            if (!in_place) {
                float *copy = own->copy + k * own->stride;
                kernels->widen(lines[k], linear->dtype, patch.count, copy);
                lines[k] = copy;
            }
        }
        kernels->mix(&job);
    }
}

static void multiply(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_product *product = (const pd_product *)work;
    const size_t depth = product->linear.depth;
    const size_t width = width_of_strips(product);
    buffers own = {scratch, .x_stride = spread_out(depth), .stride = spread_out(width)};
    own.sums = own.x + product->block_rows * own.x_stride;
    own.copy = own.sums + product->block_rows * own.stride;
    size_t widened_row = SIZE_MAX;
    for (size_t task; pd_next_task(work, &task);) {
        const pd_patch whole = pd_patch_of(product, task);
        for (size_t r = 0; r < whole.rows && whole.first_row != widened_row; r++) {
            kernels->widen(pd_row_of_x(product, whole.first_row + r), product->dtype, depth,
                           own.x + r * own.x_stride);
        }
        widened_row = whole.first_row;
        const size_t end = whole.first + whole.count;
        for (pd_patch part = whole; part.first < end; part.first += width) {
            part.count = pd_min_size(width, end - part.first);
            pd_start_sums(product, kernels, part, own.sums, own.stride);
            add_strips(product, kernels, part, &own);
            pd_store_sums(product, kernels, part, own.sums, own.stride);
        }
    }
}

void pd_plan_by_input(pd_product *product, size_t threads)
{
    const pd_linear *linear = &product->linear;
    product->block_rows = pd_even_block(product->rows, MOST_ROWS);
    const size_t spans = is_thin(product) ? threads : threads * PD_TASKS_PER_THREAD;
    product->span = pd_round_up(pd_parts(linear->outputs, spans));
    const size_t stride = spread_out(width_of_strips(product));
    product->work =
        (pd_work){.run = multiply,
                  .scratch_floats = product->block_rows * (spread_out(linear->depth) + stride) +
                                    lines_of_strips(product) * stride};
}
