/* Random products, norms, attention and recurrences, for the tests and the fuzzer.
 *
 * A trial compares a batch with scalar code in float64, and then asks for the same bits from
 * another batch of its rows. Arrays and scratch end where their contents do, so that a sanitizer
 * catches any access past them. */
#ifndef PD_TRIALS_H
#define PD_TRIALS_H

#include "kernels/kernels.h"

typedef struct {
    uint64_t seed;
    pd_dtype dtype;
    size_t rows, depth, outputs, threads;
    bool transposed, biased;
} product_trial;

/* Sequences that branch from each other, and end in new tokens. */
typedef struct {
    uint64_t seed;
    pd_dtype dtype;
    size_t sequences, longest, most_new, threads;
    size_t pool_heads, group, key_size, value_size, window;
    float scale, cap;
    bool sinks;
} attention_trial;

/* Segments over a small pool of states. Their other batch has a segment for each token. */
typedef struct {
    uint64_t seed;
    pd_dtype dtype;
    size_t segments, longest, threads;
    size_t key_heads, group, key_size, value_size, taps;
} recurrent_trial;

bool product_passes(const pd_kernels *kernels, product_trial trial);
/* It takes the trial's `rows` and `depth`. */
bool norm_passes(const pd_kernels *kernels, product_trial trial);
/* Hostile weights and states, whose logits must lie within the bounds of their sketch, and have the
 * same bits one by one. It does not take `transposed` or `threads`. */
bool sketch_passes(const pd_kernels *kernels, product_trial trial);
/* A 4-bit copy, which is read back by scalar code, and its product. */
bool coarse_passes(const pd_kernels *kernels, product_trial trial);
/* A few experts, whose width is `depth` and whose inner width is `outputs`. If it is `biased`, the
 * shares are in float32. */
bool experts_pass(const pd_kernels *kernels, product_trial trial);
bool attention_passes(const pd_kernels *kernels, attention_trial trial);
/* It has a channel for each value of each head, and does not take `key_size`. */
bool convolution_passes(const pd_kernels *kernels, recurrent_trial trial);
/* Mamba 2's scan, or else the delta rule. It does not take `taps`. */
bool recurrence_passes(const pd_kernels *kernels, recurrent_trial trial, bool is_scan);

#endif
