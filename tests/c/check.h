/* What the C tests share. A test takes a table of kernels and returns whether it passed. */
#ifndef PD_CHECK_H
#define PD_CHECK_H

#include <stdio.h>

#include "kernels/kernels.h"

#define CHECK(condition, ...)                                                                      \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            printf("%s:%d: %s is false: ", __FILE__, __LINE__, #condition);                        \
            printf(__VA_ARGS__);                                                                   \
            putchar('\n');                                                                         \
            return false;                                                                          \
        }                                                                                          \
    } while (0)

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define TEST(function) {#function, function}

typedef struct {
    const char *name;
    bool (*run)(const pd_kernels *kernels);
} test;

/* Each list ends with an empty entry. */
extern const test exact_tests[], error_bound_tests[], model_tests[], stack_tests[], growth_tests[],
    crowding_tests[], recurrent_tests[];

/* Draws every case in the file, and says whether all tokens were the expected ones. */
bool replay(const pd_kernels *kernels, FILE *cases);
/* The same for the beam searches with which the file starts. */
bool replay_beams(const pd_kernels *kernels, FILE *cases);

/* Knuth's 64-bit congruential generator, of which the high half is good enough here. */
static inline uint32_t random_word(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

static inline double random_between(uint64_t *state, double low, double high)
{
    return low + (high - low) * random_word(state) * 0x1p-32;
}

#endif
