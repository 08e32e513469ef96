/* Whole stacks of layers, in the forms that the fused models have. */
#include "stack_trial.h"
#include "values.h"

static const stack_trial small = {.layers = 2,
                                  .width = 24,
                                  .inner_width = 37,
                                  .pool_heads = 2,
                                  .group = 1,
                                  .head_size = 6,
                                  .sequences = 3,
                                  .longest = 9,
                                  .threads = 2,
                                  .window = SIZE_MAX,
                                  .is_causal = true};

static bool passes_in_each_dtype(const pd_kernels *kernels, stack_trial trial)
{
    for (size_t i = 0; i < LENGTH(dtypes); i++) {
        trial.dtype = dtypes[i];
        trial.seed = i;
        CHECK(stack_passes(kernels, trial), "dtype %d", trial.dtype);
    }
    return true;
}

static bool a_llama_stack_is_right_in_any_batch(const pd_kernels *kernels)
{
    stack_trial trial = small;
    trial.group = 3;
    trial.gated = trial.has_rope = true;
    CHECK(passes_in_each_dtype(kernels, trial), "as Llama");
    trial.window = 4;
    trial.biased = trial.has_head_norms = true;
    CHECK(passes_in_each_dtype(kernels, trial), "with the options of Mistral and Qwen");
    return true;
}

static bool a_gpt2_stack_is_right_in_any_batch(const pd_kernels *kernels)
{
    stack_trial trial = small;
    trial.centres = trial.biased = trial.has_one_projection = true;
    return passes_in_each_dtype(kernels, trial);
}

static bool t5_stacks_are_right_in_any_batch(const pd_kernels *kernels)
{
    stack_trial trial = small;
    trial.activation = PD_RELU;
    trial.bias_reach = 5;
    trial.is_causal = false;
    CHECK(passes_in_each_dtype(kernels, trial), "the encoder");
    trial.is_causal = true;
    trial.source_length = 7;
    CHECK(passes_in_each_dtype(kernels, trial), "the decoder");
    return true;
}

static bool bart_stacks_are_right_in_any_batch(const pd_kernels *kernels)
{
    stack_trial trial = small;
    trial.activation = PD_EXACT_GELU;
    trial.is_post_norm = trial.centres = true;
    trial.is_causal = false;
    CHECK(passes_in_each_dtype(kernels, trial), "the encoder");
    trial.is_causal = trial.biased = true;
    trial.source_length = 7;
    CHECK(passes_in_each_dtype(kernels, trial), "the decoder");
    return true;
}

/* More than one chunk of keys, tile of queries and task of each pointwise job. */
static bool a_stack_is_right_on_long_sequences(const pd_kernels *kernels)
{
    stack_trial trial = small;
    trial.layers = 1;
    trial.width = 32;
    trial.head_size = 16;
    trial.sequences = 2;
    trial.longest = 140;
    trial.source_length = 70;
    trial.bias_reach = 100;
    trial.gated = trial.has_rope = true;
    return stack_passes(kernels, trial);
}

const test stack_tests[] = {
    TEST(a_llama_stack_is_right_in_any_batch), TEST(a_gpt2_stack_is_right_in_any_batch),
    TEST(t5_stacks_are_right_in_any_batch),    TEST(bart_stacks_are_right_in_any_batch),
    TEST(a_stack_is_right_on_long_sequences),  {NULL, NULL},
};
