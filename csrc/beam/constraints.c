#include "beam/constraints.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/kernels.h"

void pd_constraints_free(pd_constraints *constraints)
{
    pd_sequences_free(&constraints->phrases);
    free(constraints->word_of.ids);
}

int32_t pd_constraints_outside(const pd_constraints *constraints, size_t vocab)
{
    for (size_t i = 0; i < constraints->phrases.count; i++) {
        const pd_tokens phrase = constraints->phrases.items[i];
        for (size_t j = 0; j < phrase.count; j++) {
            if ((size_t)phrase.ids[j] >= vocab) {
                return phrase.ids[j];
            }
        }
    }
    return -1;
}

static bool was_generated(pd_tokens phrase, const pd_history *history)
{
    for (size_t at = history->prompt_length; at + phrase.count <= history->length; at++) {
        if (history->tokens[at] == phrase.ids[0] &&
            memcmp(history->tokens + at, phrase.ids, phrase.count * sizeof *phrase.ids) == 0) {
            return true;
        }
    }
    return false;
}

bool pd_constraints_met(const pd_constraints *constraints, const pd_history *history, bool *met)
{
    size_t count = 0;
    memset(met, 0, constraints->count * sizeof *met);
    for (size_t i = 0; i < constraints->phrases.count; i++) {
        bool *word = &met[constraints->word_of.ids[i]];
        if (!*word && was_generated(constraints->phrases.items[i], history)) {
            *word = true;
            count++;
        }
    }
    return count == constraints->count;
}

size_t pd_phrase_progress(pd_tokens phrase, const pd_history *history)
{
    size_t length = pd_min_size(phrase.count, pd_history_generated(history));
    while (!pd_history_ends_with(history, phrase.ids, length)) {
        length--;
    }
    return length;
}

int32_t pd_constraints_missing(const pd_constraints *constraints, const pd_history *history,
                               const bool *met)
{
    size_t missing = 0;
    size_t head_start = 0; /* only one word can be continued from here */
    for (size_t i = 0; i < constraints->phrases.count;) {
        const int32_t word = constraints->word_of.ids[i];
        size_t shortest = SIZE_MAX;
        size_t left = SIZE_MAX;
        for (; i < constraints->phrases.count && constraints->word_of.ids[i] == word; i++) {
            const pd_tokens phrase = constraints->phrases.items[i];
            shortest = pd_min_size(shortest, phrase.count);
            left = met[word]
                       ? 0
                       : pd_min_size(left, phrase.count - pd_phrase_progress(phrase, history));
        }
        if (left > 0) {
            missing += shortest;
            head_start = shortest - left > head_start ? shortest - left : head_start;
        }
    }
    return (int32_t)pd_min_size(missing - head_start, PD_MAX_HISTORY);
}
