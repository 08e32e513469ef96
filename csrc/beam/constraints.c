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

static bool ends_at(pd_tokens phrase, const int32_t *generated, size_t end)
{
    return phrase.count <= end && generated[end - phrase.count] == phrase.ids[0] &&
           memcmp(generated + end - phrase.count, phrase.ids, phrase.count * sizeof *phrase.ids) ==
               0;
}

bool pd_constraints_met(const pd_constraints *constraints, const pd_history *history,
                        pd_words_met *words, bool *met)
{
    for (size_t word = 0; word < constraints->count; word++) {
        if (words->ends[word] > words->searched) {
            words->ends[word] = 0;
        }
    }
    while (words->searched < pd_history_generated(history)) {
        words->searched++;
        for (size_t i = 0; i < constraints->phrases.count; i++) {
            size_t *end = &words->ends[constraints->word_of.ids[i]];
            if (*end == 0 && ends_at(constraints->phrases.items[i],
                                     history->tokens + history->prompt_length, words->searched)) {
                *end = words->searched;
            }
        }
    }
    bool all_met = true;
    for (size_t word = 0; word < constraints->count; word++) {
        met[word] = words->ends[word] > 0;
        all_met &= met[word];
    }
    return all_met;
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
