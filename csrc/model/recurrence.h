/* The gated delta rule and Mamba 2's scan, for a row of tokens from many sequences.
 *
 * A head's state S is [key_size, value_size], in float32. Both rules run token by token, and sum in
 * one order, so a sequence has the same bits however it is cut into segments. */
#ifndef PD_RECURRENCE_H
#define PD_RECURRENCE_H

#include "model/attention.h"
#include "model/segments.h"

/* S *= e^log_decay, then S += outer(key, beta * (value - key S)), and out = query S /
 * sqrt(key_size). If it `normalizes`, each query and key x is first x / sqrt(sum(x^2) + 1e-6). */
typedef struct {
    const float *log_decays, *betas; /* [tokens, heads] */
    bool normalizes;
} pd_delta_rule;

/* With dt = softplus(step + bias), clamped to the limits:
 * S = S * e^(-dt * e^log_rate) + outer(key, dt * value), and out = query S + skip * value. */
typedef struct {
    const float *steps;                      /* [tokens, heads] */
    const float *biases, *log_rates, *skips; /* [heads] */
    float least_step, most_step;
} pd_selective_scan;

typedef struct {
    pd_work work;
    /* One of these is NULL. */
    const pd_delta_rule *delta;
    const pd_selective_scan *scan;
    pd_heads queries, keys; /* consecutive heads share one of `key_heads` */
    pd_heads values, out;
    pd_dtype dtype, out_dtype;
    size_t tokens, heads, key_heads, key_size, value_size; /* none is 0; key_heads divides heads */
    float *states;                                         /* [capacity, heads, ...] */
    pd_segments segments;                                  /* which must fit */

    size_t task_columns; /* the plan's, in whole strips */
} pd_recurrence;

void pd_plan_recurrence(pd_recurrence *job, size_t threads);

#endif
