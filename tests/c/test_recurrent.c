/* Convolutions and recurrences over segments. */
#include "model/segments.h"
#include "trials.h"
#include "values.h"

static bool convolutions_are_near_float64_and_apart_from_the_cuts(const pd_kernels *kernels)
{
    static const size_t channels[] = {1, 16, 37, 64, 130, 600, 7};
    for (size_t round = 0; round < 6 * LENGTH(channels); round++) {
        const recurrent_trial trial = {.seed = round,
                                       .dtype = dtypes[round % 3],
                                       .segments = 1 + round % 6,
                                       .longest = 20,
                                       .threads = 1 + round % 4,
                                       .key_heads = 1,
                                       .group = 1,
                                       .value_size = channels[round % LENGTH(channels)],
                                       .taps = 1 + round % 5};
        CHECK(convolution_passes(kernels, trial), "round %zu", round);
    }
    return true;
}

static bool recurrences_are_near_float64_and_apart_from_the_cuts(const pd_kernels *kernels)
{
    /* Key heads, group, key size, value size, and the longest segment. */
    static const size_t shapes[][5] = {{1, 1, 1, 1, 5},  {2, 2, 5, 7, 40},  {1, 1, 16, 32, 70},
                                       {1, 2, 3, 80, 9}, {1, 1, 33, 64, 4}, {1, 1, 2, 130, 40},
                                       {3, 1, 17, 16, 3}};
    for (size_t round = 0; round < 6 * LENGTH(shapes); round++) {
        const size_t *shape = shapes[round % LENGTH(shapes)];
        const recurrent_trial trial = {.seed = round,
                                       .dtype = dtypes[round % 3],
                                       .segments = 2 + round % 4,
                                       .longest = shape[4],
                                       .threads = 1 + round % 5,
                                       .key_heads = shape[0],
                                       .group = shape[1],
                                       .key_size = shape[2],
                                       .value_size = shape[3]};
        CHECK(recurrence_passes(kernels, trial, round % 2), "round %zu", round);
    }
    return true;
}

static bool segments_must_cover_the_tokens_and_stay_in_the_pool(const pd_kernels *kernels)
{
    (void)kernels;
    /* Two ends, two sources and two targets, for five tokens and three states. */
    static const int32_t good[6] = {2, 5, PD_NO_STATE, 2, 2, 0};
    static const int32_t bad[][6] = {{2, 4, 0, 0, 0, 0},  {2, 6, 0, 0, 0, 0},  {5, 5, 0, 0, 0, 0},
                                     {0, 5, 0, 0, 0, 0},  {-1, 5, 0, 0, 0, 0}, {7, 5, 0, 0, 0, 0},
                                     {2, 5, -2, 0, 0, 0}, {2, 5, 0, 3, 0, 0},  {2, 5, 0, 0, -1, 0},
                                     {2, 5, 0, 0, 0, 3}};
    CHECK(pd_segments_fit((pd_segments){good, good + 2, good + 4, 2}, 5, 3), "the good case");
    for (size_t i = 0; i < LENGTH(bad); i++) {
        CHECK(!pd_segments_fit((pd_segments){bad[i], bad[i] + 2, bad[i] + 4, 2}, 5, 3), "case %zu",
              i);
    }
    return true;
}

const test recurrent_tests[] = {
    TEST(convolutions_are_near_float64_and_apart_from_the_cuts),
    TEST(recurrences_are_near_float64_and_apart_from_the_cuts),
    TEST(segments_must_cover_the_tokens_and_stay_in_the_pool),
    {0},
};
