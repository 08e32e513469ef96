/* Turns the fuzzer's bytes into settings, logits and masks. Past their end, every choice is 0. */
#ifndef FUZZ_INPUT_H
#define FUZZ_INPUT_H

#include <stdio.h>
#include <stdlib.h>

#include "decode/row.h"
#include "decode/view.h"

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                  \
            (void)fflush(stdout); /* where a trial says why it failed */                           \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define ONE_OF(input, ...)                                                                         \
    ((const double[]){__VA_ARGS__})[choose(input, sizeof((double[]){__VA_ARGS__}) / sizeof(double))]

typedef struct {
    const uint8_t *bytes;
    size_t left;
    size_t vocab;
} fuzz_input;

/* Exactly as large as their contents, so that a read past a row is caught. */
typedef struct {
    pd_logits logits;
    pd_mask mask;
    void *logits_memory, *mask_memory;
} fuzz_row;

/* A number below `bound`, which is at most 65,536. */
size_t choose(fuzz_input *input, size_t bound);
int32_t choose_token(fuzz_input *input);
pd_sequences choose_sequences(fuzz_input *input, size_t most);
/* Settings that the Python layer would accept. Free them with pd_settings_free. */
void choose_settings(fuzz_input *input, pd_settings *settings, bool stages, bool stateful);
/* A row with a prompt, a seed and a limit. */
pd_row choose_history(fuzz_input *input, const pd_settings *settings);
fuzz_row choose_row(fuzz_input *input);
void free_row(fuzz_row row);

void fuzz_sampler(fuzz_input *input, pd_scratch *scratch);
void fuzz_beams(fuzz_input *input, pd_scratch *scratch);
void fuzz_model(fuzz_input *input);
void fuzz_stack(fuzz_input *input);

#endif
