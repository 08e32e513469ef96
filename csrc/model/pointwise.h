/* The layers between products, which work on each value or each row by itself. */
#ifndef PD_POINTWISE_H
#define PD_POINTWISE_H

#include "model/work.h"

/* The kernel `gate` on each value: SiLU, or a form of GELU that is written with tanh. */
typedef struct {
    pd_work work;
    const char *x;
    char *out;
    pd_dtype dtype;
    size_t count;
    float linear, cubic;
} pd_activation;

void pd_plan_activation(pd_activation *activation);

/* out = weight * x / sqrt(mean(x^2) + epsilon) for each row. The quotient is within
 * (width / 32 + 12) * 2^-24 of itself, and is rounded to the dtype before it meets the weight. */
typedef struct {
    pd_work work;
    const char *x, *weight;
    char *out;
    pd_dtype dtype;
    size_t rows, width; /* neither is 0 */
    float epsilon;
} pd_norm;

void pd_plan_norm(pd_norm *norm);

#endif
