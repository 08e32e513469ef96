/* A product, an attention or a recurrence of any shape, as a trial of the C tests. */
#include "input.h"

#include "../c/trials.h"

/* Keeps a run to some milliseconds. */
#define MOST_TERMS ((size_t)1 << 17)

/* From 1 to `most`, but mostly small, and often in whole lines. */
static size_t choose_size(fuzz_input *input, size_t most)
{
    const size_t kind = choose(input, 4);
    const size_t size = 1 + choose(input, pd_max_size(kind < 2 ? pd_min_size(most, 40) : most, 1));
    return kind % 2 && size >= PD_LINE ? size / PD_LINE * PD_LINE : size;
}

static void fuzz_product(fuzz_input *input, const pd_kernels *kernels, pd_dtype dtype)
{
    product_trial trial = {.seed = choose(input, 65536), .dtype = dtype};
    trial.transposed = choose(input, 2);
    trial.biased = choose(input, 2);
    trial.threads = 1 + choose(input, 8);
    trial.rows = choose_size(input, 400);
    trial.depth = choose_size(input, pd_min_size(MOST_TERMS / trial.rows, 3200));
    const size_t terms = (trial.rows + 4) * trial.depth;
    trial.outputs = choose_size(input, pd_min_size(MOST_TERMS / terms, 4200));
    REQUIRE(product_passes(kernels, trial));
    REQUIRE(norm_passes(kernels, trial));
    REQUIRE(sketch_passes(kernels, trial));
    REQUIRE(coarse_passes(kernels, trial));
    REQUIRE(experts_pass(kernels, trial));
}

static void fuzz_attention(fuzz_input *input, const pd_kernels *kernels, pd_dtype dtype)
{
    attention_trial trial = {.seed = choose(input, 65536), .dtype = dtype};
    trial.threads = 1 + choose(input, 8);
    trial.scale = (float)ONE_OF(input, 0.125, 1, 30, 0, -0.3);
    trial.cap = (float)ONE_OF(input, 0, 0, 50, 0.7);
    trial.sinks = choose(input, 2);
    trial.window = choose(input, 2) ? choose_size(input, 200) : SIZE_MAX;
    trial.pool_heads = 1 + choose(input, 3);
    trial.group = (size_t)ONE_OF(input, 1, 1, 1, 2, 2, 3, 4, 7, 16, 48, 49, 100);
    trial.key_size = choose_size(input, 130);
    trial.value_size = choose_size(input, 130);
    size_t left = 4 * MOST_TERMS / (trial.pool_heads * trial.group) /
                  (trial.key_size + trial.value_size + 16);
    trial.longest = choose_size(input, pd_min_size(left, 270));
    left /= trial.longest;
    trial.sequences = choose_size(input, pd_min_size(left, 60));
    trial.most_new = choose_size(input, pd_min_size(left / trial.sequences, trial.longest));
    REQUIRE(attention_passes(kernels, trial));
}

static void fuzz_recurrent(fuzz_input *input, const pd_kernels *kernels, pd_dtype dtype)
{
    recurrent_trial trial = {.seed = choose(input, 65536), .dtype = dtype};
    trial.threads = 1 + choose(input, 20);
    trial.taps = 1 + choose(input, 12);
    trial.key_heads = 1 + choose(input, 3);
    trial.group = 1 + choose(input, 3);
    trial.value_size = choose_size(input, 200);
    size_t left = MOST_TERMS / (trial.key_heads * trial.group * trial.value_size);
    trial.key_size = choose_size(input, pd_min_size(left, 130));
    left /= trial.key_size + trial.taps;
    trial.longest = choose_size(input, pd_min_size(left, 100));
    trial.segments = choose_size(input, pd_min_size(left / trial.longest, 12));
    REQUIRE(convolution_passes(kernels, trial));
    REQUIRE(recurrence_passes(kernels, trial, choose(input, 2)));
}

/* Each instruction set has tiles of its own, so the input picks among all that the CPU has. */
void fuzz_model(fuzz_input *input)
{
    const pd_kernels *kernels = pd_kernels_available(choose(input, 4));
    kernels = kernels ? kernels : &pd_kernels_portable;
    const pd_dtype dtype = (pd_dtype)choose(input, PD_FLOAT64);
    const size_t kind = choose(input, 3);
    if (kind == 0) {
        fuzz_product(input, kernels, dtype);
    } else if (kind == 1) {
        fuzz_attention(input, kernels, dtype);
    } else {
        fuzz_recurrent(input, kernels, dtype);
    }
}
