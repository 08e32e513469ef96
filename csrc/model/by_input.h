/* The product of a layer whose weights are stored input by input. */
#ifndef PD_BY_INPUT_H
#define PD_BY_INPUT_H

#include "model/linear.h"

/* The part of pd_plan_product that is for the layout PD_BY_INPUT. */
void pd_plan_by_input(pd_product *product, size_t threads);

#endif
