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

/* The rest is the steps of a product of the layout PD_BY_OUTPUT, for jobs that make many. */

/* The outputs whose sums are held at once, and the floats from one row's sums to the next. */
#define PD_SLAB ((size_t)128)
#define PD_SUMS_STRIDE (PD_SLAB + PD_LINE)

/* How many rows to pack at once. pd_most_product_scratch is enough for them. */
size_t pd_rows_that_fit(size_t depth);

/* Packs rows of x into the scratch, and returns the kernel's job without its weights. Its `out` is
 * room for a slab's sums. The product needs no plan and no `out`. */
pd_dots pd_pack_rows(const pd_product *product, const pd_kernels *kernels, size_t first_row,
                     size_t rows, float *scratch);

/* Adds to the sums of `count` outputs from `first` on. Those from `next` on will follow. */
void pd_add_slab(const pd_linear *linear, const pd_kernels *kernels, pd_dots job, size_t first,
                 size_t count, size_t next);

#endif
