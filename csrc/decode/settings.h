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

/* What a user's stage gets. It sets to -inf the values that go, and may replace the others. */
typedef struct {
    int32_t *ids;
    double *values;
    size_t count;
    bool replaced;
    pd_tokens prompt, generated;
    uint64_t step;
    void *caller; /* the scratch's */
} pd_survivors;

/* A choice is the index of the value among the field's choices. A number or size of None is 0. */
#define PD_SETTINGS(NUMBER, SIZE, TOKENS, SEQUENCES, FLOATS)                                       \
    NUMBER(temperature)                                                                            \
    SIZE(top_k)                                                                                    \
    SIZE(top_k_ties)                                                                               \
    NUMBER(top_p)                                                                                  \
    NUMBER(min_p)                                                                                  \
    NUMBER(typical_p)                                                                              \
    NUMBER(epsilon_cutoff)                                                                         \
    NUMBER(eta_cutoff)                                                                             \
    NUMBER(top_h)                                                                                  \
    NUMBER(top_n_sigma)                                                                            \
    NUMBER(xtc_probability)                                                                        \
    NUMBER(xtc_threshold)                                                                          \
    NUMBER(dynatemp_range)                                                                         \
    NUMBER(dynatemp_exponent)                                                                      \
    SIZE(mirostat)                                                                                 \
    NUMBER(mirostat_tau)                                                                           \
    NUMBER(mirostat_eta)                                                                           \
    NUMBER(adaptive_p_target)                                                                      \
    NUMBER(adaptive_p_decay)                                                                       \
    SIZE(min_tokens_to_keep)                                                                       \
    SEQUENCES(logit_bias) /* sorted by last token */                                               \
    FLOATS(bias_values)   /* one for each of logit_bias */                                         \
    NUMBER(repetition_penalty)                                                                     \
    NUMBER(frequency_penalty)                                                                      \
    NUMBER(presence_penalty)                                                                       \
    SIZE(repetition_scope)                                                                         \
    SIZE(frequency_scope)                                                                          \
    SIZE(penalty_window)                                                                           \
    NUMBER(dry_multiplier)                                                                         \
    NUMBER(dry_base)                                                                               \
    SIZE(dry_allowed_length)                                                                       \
    SIZE(dry_window)                                                                               \
    SEQUENCES(dry_sequence_breakers) /* those of several tokens */                                 \
    TOKENS(dry_breaker_tokens)       /* those of one, sorted */                                    \
    SIZE(no_repeat_ngram_size)                                                                     \
    SEQUENCES(bad_words_ids)                                                                       \
    TOKENS(suppress_tokens)                                                                        \
    TOKENS(begin_suppress_tokens)                                                                  \
    SIZE(min_new_tokens)                                                                           \
    SIZE(min_length)                                                                               \
    TOKENS(forced_bos_token_id)                                                                    \
    TOKENS(forced_eos_token_id)                                                                    \
    SIZE(thinking_budget)                                                                          \
    TOKENS(thinking_start_ids)                                                                     \
    TOKENS(thinking_end_ids)                                                                       \
    TOKENS(thinking_close_ids) /* empty unless there is a budget */                                \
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
    /* For each stage named "user", the caller's function. `call` runs one, and says if it worked.
     */
    void *functions[PD_MAX_STAGES];
    bool (*call)(void *function, pd_survivors *survivors);
    /* Set by pd_settings_finish, in stages.h. */
    bool carries_state; /* mirostat or adaptive-p is on */
    int32_t largest_token;
    const char *largest_token_field;
} pd_settings;

/* Sets `largest_token` and `largest_token_field`. */
void pd_settings_find_largest_token(pd_settings *settings);
/* Frees the lists, which must come from malloc. */
void pd_settings_free(pd_settings *settings);
void pd_sequences_free(pd_sequences *sequences);

/* For qsort and bsearch. */
int pd_compare_tokens(const void *left, const void *right);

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
