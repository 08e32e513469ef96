/* Work grows no faster than the job. It is counted in the blocks of logits that are searched. */
#include "beam/search.h"
#include "case_reader.h"
#include "check.h"

#define VOCAB 16384
#define STEPS 4

static const pd_kernels *real_kernels;
static size_t blocks_searched;

static uint64_t counted_at_least(const float *block, float low)
{
    blocks_searched++;
    return real_kernels->at_least(block, low);
}

static size_t work_of_sampling(const pd_kernels *kernels, size_t width, bool distinct)
{
    static float values[VOCAB];
    uint64_t state = 1;
    for (size_t i = 0; i < VOCAB; i++) {
        values[i] = (float)random_between(&state, -14, -8);
    }
    const pd_logits logits = {.data = (const char *)values,
                              .dtype = PD_FLOAT32,
                              .stride = sizeof *values,
                              .vocab = VOCAB};
    const pd_settings settings = {
        .temperature = 1, .repetition_penalty = 1, .min_tokens_to_keep = 1, .pad_token_id = -1};
    pd_row origin = {.settings = &settings, .limit = STEPS};
    pd_search search = {.options = {.width = width,
                                    .groups = 1,
                                    .normalized = true,
                                    .sample = true,
                                    .renormalize = distinct,
                                    .distinct = distinct},
                        .origins = &origin,
                        .prompt_count = 1};
    pd_kernels counting = *kernels;
    counting.at_least = counted_at_least;
    pd_scratch *scratch = pd_scratch_new(VOCAB);
    require(scratch && pd_search_start(&search) == PD_OK, "out of memory");
    scratch->kernels = &counting;
    real_kernels = kernels;
    blocks_searched = 0;
    while (pd_search_rows(&search) > 0) {
        require(pd_search_begin(&search) == PD_OK, "out of memory");
        pd_search_open_group(&search, 0);
        for (size_t row = 0; row < pd_search_rows(&search); row++) {
            const pd_outcome outcome = pd_search_propose(&search, row, scratch, logits, PD_NO_MASK);
            require(outcome.status == PD_OK, "a beam failed");
        }
        pd_search_gather(&search, 0);
        pd_search_choose(&search, 0);
        pd_search_commit(&search);
    }
    require(search.groups->now.finished_count == width, "the search lost beams");
    pd_search_free(&search);
    pd_scratch_free(scratch);
    return blocks_searched;
}

/* Eight times the beams may take their logarithm's growth on top, but not their own. */
static bool grows_with_the_beams(const pd_kernels *kernels, bool distinct)
{
    const size_t few = work_of_sampling(kernels, 8, distinct);
    const size_t many = work_of_sampling(kernels, 64, distinct);
    CHECK(few > 0 && many < 16 * few, "8 beams search %zu blocks, and 64 search %zu", few, many);
    return true;
}

static bool beam_sampling_grows_with_the_beams(const pd_kernels *kernels)
{
    return grows_with_the_beams(kernels, false);
}

static bool sampling_without_replacement_grows_with_the_samples(const pd_kernels *kernels)
{
    return grows_with_the_beams(kernels, true);
}

const test growth_tests[] = {
    TEST(beam_sampling_grows_with_the_beams),
    TEST(sampling_without_replacement_grows_with_the_samples),
    {0},
};
