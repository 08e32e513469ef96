/* Forced words. A word is met when the generated tokens hold any one of its phrases. */
#ifndef PD_CONSTRAINTS_H
#define PD_CONSTRAINTS_H

#include "decode/history.h"

typedef struct {
    size_t count;
    pd_sequences phrases;
    pd_tokens word_of; /* for each phrase, ascending */
} pd_constraints;

/* What is known of one history, so that a step reads only its new tokens. Whoever cuts the history
 * lowers `searched` to the generated tokens that stay. */
typedef struct {
    size_t searched;
    size_t *ends; /* for each word, how many generated tokens it took to meet it, or 0 */
} pd_words_met;

void pd_constraints_free(pd_constraints *constraints);
/* A token of some phrase that the vocabulary lacks, or -1. */
int32_t pd_constraints_outside(const pd_constraints *constraints, size_t vocab);

/* Fills `met`, one for each word, and says whether all are. */
bool pd_constraints_met(const pd_constraints *constraints, const pd_history *history,
                        pd_words_met *words, bool *met);
/* How many more tokens it takes to meet all words, one after the other. `met` is that of the
 * history without its last token. */
int32_t pd_constraints_missing(const pd_constraints *constraints, const pd_history *history,
                               const bool *met);
/* How many of the phrase's first tokens end the generated ones. */
size_t pd_phrase_progress(pd_tokens phrase, const pd_history *history);

#endif
