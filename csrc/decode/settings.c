#include "decode/settings.h"

#include <stdlib.h>

#define SKIP(name)

static void note_tokens(pd_settings *settings, pd_tokens tokens, const char *field)
{
    for (size_t i = 0; i < tokens.count; i++) {
        if (tokens.ids[i] > settings->largest_token) {
            settings->largest_token = tokens.ids[i];
            settings->largest_token_field = field;
        }
    }
}

static void note_sequences(pd_settings *settings, pd_sequences sequences, const char *field)
{
    for (size_t i = 0; i < sequences.count; i++) {
        note_tokens(settings, sequences.items[i], field);
    }
}

void pd_settings_find_largest_token(pd_settings *settings)
{
    settings->largest_token = 0;
#define NOTE_TOKENS(name) note_tokens(settings, settings->name, #name);
#define NOTE_SEQUENCES(name) note_sequences(settings, settings->name, #name);
    PD_SETTINGS(SKIP, SKIP, NOTE_TOKENS, NOTE_SEQUENCES, SKIP)
}

int pd_compare_tokens(const void *left, const void *right)
{
    return *(const int32_t *)left - *(const int32_t *)right;
}

void pd_sequences_free(pd_sequences *sequences)
{
    for (size_t i = 0; i < sequences->count; i++) {
        free(sequences->items[i].ids);
    }
    free(sequences->items);
}

void pd_settings_free(pd_settings *settings)
{
#define FREE_TOKENS(name) free(settings->name.ids);
#define FREE_SEQUENCES(name) pd_sequences_free(&settings->name);
#define FREE_FLOATS(name) free(settings->name.values);
    PD_SETTINGS(SKIP, SKIP, FREE_TOKENS, FREE_SEQUENCES, FREE_FLOATS)
}
