/* A stack of layers of any form, as a trial of the C tests. */
#include "input.h"

#include "../c/stack_trial.h"

/* Keeps a run to some milliseconds. */
#define MOST_TERMS ((size_t)1 << 17)

static void choose_form(fuzz_input *input, stack_trial *trial)
{
    trial->activation = (pd_activation_kind)choose(input, PD_ACTIVATION_KINDS);
    trial->is_causal = choose(input, 2);
    trial->is_post_norm = choose(input, 2);
    trial->centres = choose(input, 2);
    trial->biased = choose(input, 2);
    trial->gated = choose(input, 2);
    trial->has_one_projection = choose(input, 2);
    trial->has_head_norms = choose(input, 2);
    trial->has_rope = choose(input, 2);
    trial->window = choose(input, 2) ? 1 + choose(input, 80) : SIZE_MAX;
    trial->source_length = choose(input, 2) ? 1 + choose(input, 80) : 0;
    trial->bias_reach = choose(input, 2) ? 1 + choose(input, 80) : 0;
}

void fuzz_stack(fuzz_input *input)
{
    const pd_kernels *kernels = pd_kernels_available(choose(input, 4));
    stack_trial trial = {.seed = choose(input, 65536)};
    trial.dtype = (pd_dtype)choose(input, PD_FLOAT64);
    trial.threads = 1 + choose(input, 8);
    choose_form(input, &trial);
    trial.layers = 1 + choose(input, MOST_TRIAL_LAYERS);
    trial.width = 1 + choose(input, 40);
    trial.inner_width = 1 + choose(input, 70);
    trial.pool_heads = 1 + choose(input, 2);
    trial.group = 1 + choose(input, 3);
    trial.head_size = (trial.has_rope ? 2 : 1) * (1 + choose(input, 17));
    const size_t head_values = trial.pool_heads * trial.group * trial.head_size;
    const size_t weights = trial.width * (4 * head_values + 3 * trial.inner_width);
    const size_t tokens = 1 + MOST_TERMS / trial.layers / (weights + 100 * head_values);
    trial.longest = 1 + choose(input, pd_min_size(tokens, 140));
    trial.sequences = 1 + choose(input, pd_min_size(tokens / trial.longest, 20));
    REQUIRE(stack_passes(kernels ? kernels : &pd_kernels_portable, trial));
}
