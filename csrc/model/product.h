/* A linear layer, on its weights where they lie. */
#ifndef PD_PRODUCT_H
#define PD_PRODUCT_H

#include "model/work.h"

/* out = x @ weight.T + bias, or x @ weight + bias if `transposed`. The arrays are contiguous and of
 * one dtype. Sums are in float32, in an order that depends on `depth`, `transposed` and the
 * instruction set alone. */
typedef struct {
    pd_work work;
    const char *x, *weight, *bias; /* `bias` may be NULL */
    char *out;
    pd_dtype dtype;
    size_t rows, depth, outputs; /* none is 0 */
    bool transposed;

    size_t block_rows, span; /* a task's rows and outputs */
} pd_product;

void pd_plan_product(pd_product *product, size_t threads);

#endif
