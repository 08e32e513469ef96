/* The layers between products, which work on each value or each row by itself. */
#ifndef PD_POINTWISE_H
#define PD_POINTWISE_H

#include "model/attention.h"
#include "model/work.h"

typedef enum {
    PD_SIGMOID_GATE, /* the kernel `gate`: SiLU, or a form of GELU that is written with tanh */
    PD_EXACT_GELU,
    PD_RELU,
    PD_SIGMOID,
    PD_SOFTPLUS,
    PD_TANH,
    PD_ACTIVATION_KINDS
} pd_activation_kind;

typedef struct {
    pd_activation_kind kind;
    float linear, cubic; /* of a sigmoid gate */
} pd_activation_function;

/* In place. It may also change the values up to the end of the last line. */
void pd_apply_function(pd_activation_function function, const pd_kernels *kernels, float *values,
                       size_t count);

/* out = function(x), times `factors` unless that is NULL, and rounded once. `out` may be `x`. */
typedef struct {
    pd_work work;
    const char *x, *factors;
    char *out;
    pd_dtype dtype;
    size_t count;
    pd_activation_function function;
} pd_activation;

void pd_plan_activation(pd_activation *activation);

/* The RMS norms of model families. q(x) is x / sqrt(mean(x^2) + epsilon), and [y] is y rounded to
 * the dtype of x. All else is in float32. */
typedef enum {
    PD_NORM_ROUNDED,      /* [weight * [q(x)]] */
    PD_NORM_PLAIN,        /* [weight * q(x)] */
    PD_NORM_ZERO_CENTRED, /* [(1 + weight) * q(x)] */
    PD_NORM_THEN_GATE,    /* [[weight * [q(x)]] * function(gate)] */
    PD_GATE_THEN_NORM,    /* [weight * [q(x * function(gate))]] */
    PD_NORM_KINDS
} pd_norm_kind;

/* Applies a norm to each row. q is within (width / 32 + 12) * 2^-24 of itself. */
typedef struct {
    pd_work work;
    pd_norm_kind kind;
    const char *x;
    const char *weight; /* a row for each group, or NULL for a factor of 1 */
    const char *gate;   /* as many values as x, or NULL for a factor of 1 */
    char *out;
    pd_dtype dtype, weight_dtype, gate_dtype; /* the first is that of x and out */
    size_t rows, width, groups;               /* none is 0, and row r is of group r % groups */
    float epsilon;
    pd_activation_function function;
} pd_norm;

void pd_plan_norm(pd_norm *norm);

/* An RMS norm, or a layer norm if it `centres`. With no weight, it changes nothing. */
typedef struct {
    const char *weight, *bias; /* either may be NULL */
    float epsilon;
    bool centres;
} pd_norm_weights;

/* Adds `update` to each row of the residual stream, and writes the norm of the sum to `out`. All
 * is in float32 until then. */
typedef struct {
    pd_work work;
    float *residual; /* each row in whole lines */
    const char *update;
    char *out;
    pd_dtype dtype;
    size_t rows, width; /* neither is 0 */
    pd_norm_weights norm;
    bool starts;     /* the stream holds nothing yet */
    bool keeps_norm; /* the stream goes on from the norm, and not from the sum */
} pd_residual_norm;

void pd_plan_residual_norm(pd_residual_norm *job);

/* Gets the tokens ready for attention. Each head's query and key gets its norm and then its rotary
 * position, in float32: the halves (a, b) become (a, b) * cos + (-b, a) * sin. Queries stay where
 * they are, and the keys and values of token t go to the slot `token_slots[t]`. */
typedef struct {
    pd_work work;
    pd_heads queries, keys, values, key_pool, value_pool;
    pd_dtype dtype;
    size_t tokens, heads, pool_heads, size; /* none is 0 */
    const int32_t *token_slots;
    pd_norm_weights query_norm, key_norm;
    const float *cos, *sin; /* NULL, or a row for each token; `size` is then even */
} pd_head_preparation;

void pd_plan_head_preparation(pd_head_preparation *job);

#endif
