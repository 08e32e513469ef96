/* A copy of a linear layer with four bits for each weight, from which a model drafts its tokens.
 *
 * The copy is the planes of `pd_nibbles` and then its steps, for each line of outputs in turn.
 * Zeros fill the last line and the last group. A product rounds each group of its input to bytes,
 * so that most of its sums are of integers. It has no tiles of rows, and suits only a few. */
#ifndef PD_COARSE_H
#define PD_COARSE_H

#include "model/linear.h"

size_t pd_coarse_size(const pd_linear *linear);

/* Makes the copy of a layer that is not coarse itself. */
typedef struct {
    pd_work work;
    const pd_linear *linear;
    char *copy; /* pd_coarse_size bytes, aligned to 64 */
} pd_coarsening;

void pd_plan_coarsening(pd_coarsening *job);

/* The part of pd_plan_product that is for the layout PD_COARSE. */
void pd_plan_coarse_product(pd_product *product, size_t threads);

#endif
