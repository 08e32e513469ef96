/* A random stack of layers, for the tests and the fuzzer.
 *
 * A trial compares a pass with scalar code in float64. It then asks for the same bits from one
 * sequence alone: cut in two if it is causal, in other slots, and with only some tokens wanted. */
#ifndef PD_STACK_TRIAL_H
#define PD_STACK_TRIAL_H

#include "model/layer.h"

#define MOST_TRIAL_LAYERS 2

typedef struct {
    uint64_t seed;
    pd_dtype dtype;
    size_t layers, width, inner_width, pool_heads, group, head_size;
    size_t sequences, longest, threads;
    size_t window;
    size_t source_length; /* 0 for no cross-attention */
    size_t bias_reach;    /* 0 for no position bias */
    pd_activation_kind activation;
    bool is_causal, is_post_norm, centres, biased, gated;
    bool has_one_projection, has_head_norms;
    bool has_rope; /* which needs an even `head_size` */
} stack_trial;

bool stack_passes(const pd_kernels *kernels, stack_trial trial);

#endif
