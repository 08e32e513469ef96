/* A linear layer's product, on its weights where they lie. */
#ifndef PD_PRODUCT_H
#define PD_PRODUCT_H

#include "model/linear.h"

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
