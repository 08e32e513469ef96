/* One row's settings, already checked. The names are those of SamplingConfig's fields. */
#ifndef PD_SETTINGS_H
#define PD_SETTINGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Makes decimal cases, such as a top_p that the first tokens reach exactly, come out as on paper.
 */
#define PD_SLACK 1e-6
#define PD_MAX_STAGES 32

typedef struct {
    int32_t *ids;
    size_t count;
} pd_tokens;

typedef struct {
    pd_tokens *items; /* none is empty */
    size_t count;
} pd_sequences;

typedef struct {
    float *values;
    size_t count;
} pd_floats;

/* A choice is the index of the value among the field's choices. A size of None is 0. */
#define PD_SETTINGS(NUMBER, SIZE, TOKENS, SEQUENCES, FLOATS)                                       \
    NUMBER(temperature)                                                                            \
    SIZE(top_k)                                                                                    \
    SIZE(top_k_ties)                                                                               \
    NUMBER(top_p)                                                                                  \
    NUMBER(min_p)                                                                                  \
    SIZE(min_tokens_to_keep)                                                                       \
    SEQUENCES(logit_bias) /* sorted by last token */                                               \
    FLOATS(bias_values)   /* one for each of logit_bias */                                         \
    NUMBER(repetition_penalty)                                                                     \
    NUMBER(frequency_penalty)                                                                      \
    NUMBER(presence_penalty)                                                                       \
    SIZE(repetition_scope)                                                                         \
    SIZE(frequency_scope)                                                                          \
    SIZE(penalty_window)                                                                           \
    SIZE(no_repeat_ngram_size)                                                                     \
    SEQUENCES(bad_words_ids)                                                                       \
    TOKENS(suppress_tokens)                                                                        \
    TOKENS(begin_suppress_tokens)                                                                  \
    SIZE(min_new_tokens)                                                                           \
    SIZE(min_length)                                                                               \
    TOKENS(forced_bos_token_id)                                                                    \
    TOKENS(forced_eos_token_id)                                                                    \
    TOKENS(eos_token_id)

enum {
    PD_TIES_CUT,
    PD_TIES_KEEP
};
enum {
    PD_SCOPE_ALL,
    PD_SCOPE_GENERATED
};

#define PD_NUMBER_FIELD(name) double name;
#define PD_SIZE_FIELD(name) size_t name;
#define PD_TOKENS_FIELD(name) pd_tokens name;
#define PD_SEQUENCES_FIELD(name) pd_sequences name;
#define PD_FLOATS_FIELD(name) pd_floats name;

typedef struct {
    PD_SETTINGS(PD_NUMBER_FIELD, PD_SIZE_FIELD, PD_TOKENS_FIELD, PD_SEQUENCES_FIELD,
                PD_FLOATS_FIELD)
    int64_t pad_token_id;
    uint8_t order[PD_MAX_STAGES]; /* the stages that are on, from pd_stage_index */
    size_t stage_count;
    /* Set by pd_settings_finish. */
    int32_t largest_token;
    const char *largest_token_field;
} pd_settings;

/* Call once the fields are filled. */
void pd_settings_finish(pd_settings *settings);
/* Frees the lists, which must come from malloc. */
void pd_settings_free(pd_settings *settings);
void pd_sequences_free(pd_sequences *sequences);

static inline bool pd_tokens_hold(pd_tokens tokens, int32_t token)
{
    for (size_t i = 0; i < tokens.count; i++) {
        if (tokens.ids[i] == token) {
            return true;
        }
    }
    return false;
}

#endif
