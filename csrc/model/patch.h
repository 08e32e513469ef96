/* What the products of all layouts share: a task is a patch of the result. */
#ifndef PD_PATCH_H
#define PD_PATCH_H

#include <string.h>

#include "model/linear.h"

#define PD_TASKS_PER_THREAD ((size_t)4)
#define PD_ROW_MULTIPLE ((size_t)6) /* whole tiles on every instruction set */

typedef struct {
    size_t first_row, rows;
    size_t first, count; /* of the outputs */
} pd_patch;

/* The rows of each block, if there are as few blocks of about `most` as can be, and all alike. */
static inline size_t pd_even_block(size_t rows, size_t most)
{
    const size_t even = pd_parts(rows, pd_parts(rows, most));
    return pd_parts(even, PD_ROW_MULTIPLE) * PD_ROW_MULTIPLE;
}

/* The tasks of one block of rows follow each other. */
static inline pd_patch pd_patch_of(const pd_product *product, size_t task)
{
    const size_t spans = pd_parts(product->linear.outputs, product->span);
    const size_t first_row = task / spans * product->block_rows;
    const size_t first = task % spans * product->span;
    return (pd_patch){first_row, pd_min_size(product->block_rows, product->rows - first_row), first,
                      pd_min_size(product->span, product->linear.outputs - first)};
}

static inline const char *pd_row_of_x(const pd_product *product, size_t row)
{
    return product->x + row * product->linear.depth * pd_dtype_size(product->dtype);
}

/* Sets a patch's sums to the bias, in whole lines. */
static inline void pd_start_sums(const pd_product *product, const pd_kernels *kernels,
                                 pd_patch patch, float *sums, size_t stride)
{
    const pd_linear *linear = &product->linear;
    for (size_t r = 0; r < patch.rows; r++) {
        if (linear->bias) {
            kernels->widen(linear->bias + patch.first * pd_dtype_size(linear->dtype), linear->dtype,
                           patch.count, sums + r * stride);
        }
        /* Line by line, since a longer memset may become an instruction that is slow to start. */
        for (size_t i = 0; !linear->bias && i < patch.count; i += PD_LINE) {
            memset(sums + r * stride + i, 0, PD_LINE * sizeof *sums);
        }
    }
}

static inline void pd_store_sums(const pd_product *product, const pd_kernels *kernels,
                                 pd_patch patch, const float *sums, size_t stride)
{
    for (size_t r = 0; r < patch.rows; r++) {
        const size_t place = (patch.first_row + r) * product->linear.outputs + patch.first;
        kernels->narrow(sums + r * stride, patch.count, product->dtype,
                        product->out + place * pd_dtype_size(product->dtype));
    }
}

#endif
