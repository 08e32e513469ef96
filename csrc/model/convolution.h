/* A short causal convolution of a row of tokens from many sequences. Each channel has its own taps.
 *
 * A state is a sequence's last taps - 1 inputs, the oldest first. An output depends on those and
 * its own input alone, so it has the same bits however the sequence is cut into segments. */
#ifndef PD_CONVOLUTION_H
#define PD_CONVOLUTION_H

#include "model/segments.h"
#include "model/work.h"

/* The sum is that of the kernel `convolve`. It is rounded to the dtype, and again after SiLU. */
typedef struct {
    pd_work work;
    const char *x;      /* [tokens, channels] */
    ptrdiff_t x_stride; /* the bytes from one token to the next */
    const char *weight; /* [channels, taps] */
    const char *bias;   /* or NULL */
    char *states;       /* [capacity, taps - 1, channels] */
    char *out;          /* [tokens, channels] */
    pd_dtype dtype;
    size_t tokens, channels, taps; /* none is 0 */
    bool applies_silu;
    pd_segments segments; /* which must fit */

    size_t task_channels; /* the plan's, in whole lines */
} pd_convolution;

void pd_plan_convolution(pd_convolution *job, size_t threads);

#endif
