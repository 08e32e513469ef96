/* A linear layer, and the job of applying it. model/product.h plans that job for any layout. */
#ifndef PD_LINEAR_H
#define PD_LINEAR_H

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

#endif
