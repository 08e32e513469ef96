/* A linear layer, on its weights where they lie. */
#ifndef PD_PRODUCT_H
#define PD_PRODUCT_H

#include "model/work.h"

typedef enum {
    PD_BY_OUTPUT, /* [outputs][depth], as in torch's Linear */
    PD_BY_INPUT,  /* [depth][outputs], as in GPT-2 */
    PD_COARSE     /* four bits for each weight: see model/coarse.h */
} pd_weight_layout;

/* The arrays are contiguous. */
typedef struct {
    const char *weight, *bias; /* `bias` may be NULL */
    pd_dtype dtype;            /* of the bias, and of a weight that is not coarse */
    pd_weight_layout layout;
    size_t depth, outputs; /* neither is 0 */
} pd_linear;

/* Applies a layer to each row of x. The arrays are contiguous. Sums are in float32, in an order
 * that depends on the layer's depth and layout, the dtypes and the instruction set alone. */
typedef struct {
    pd_work work;
    pd_linear linear;
    const char *x;
    char *out;
    pd_dtype dtype; /* of x and out */
    size_t rows;    /* not 0 */

    size_t block_rows, span; /* a task's rows and outputs */
} pd_product;

void pd_plan_product(pd_product *product, size_t threads);

/* The most floats of scratch that a plan asks for, if the layout is PD_BY_OUTPUT. */
size_t pd_most_product_scratch(size_t depth);

/* The floats of scratch that pd_product_at needs. */
size_t pd_product_at_scratch(size_t depth);

/* Chosen outputs for one row of x, with the bits that the whole product gives, but as float32. The
 * layout is PD_BY_OUTPUT. The product needs no plan and no `out`. */
void pd_product_at(const pd_product *product, const pd_kernels *kernels, size_t row,
                   const int32_t *outputs, size_t count, float *scratch, float *out);

#endif
