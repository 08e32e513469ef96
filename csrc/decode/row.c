#include "decode/row.h"

void pd_row_free(pd_row *row)
{
    pd_history_free(&row->history);
}

pd_status pd_row_copy(pd_row *copy, const pd_row *row)
{
    *copy = *row;
    return pd_history_copy(&copy->history, &row->history);
}

pd_status pd_row_reserve(pd_row *row, size_t count)
{
    return pd_history_reserve(&row->history, count);
}

static bool has_ended(const pd_row *row)
{
    const pd_history *history = &row->history;
    size_t generated = pd_history_generated(history);
    return generated >= row->limit ||
           (generated > 0 &&
            pd_tokens_hold(row->settings->eos_token_id, history->tokens[history->length - 1]));
}

void pd_row_accept(pd_row *row, int32_t token)
{
    pd_history_push(&row->history, token);
    row->finished = has_ended(row);
}

void pd_row_rewind(pd_row *row, size_t count)
{
    if (count > 0) {
        pd_history_cut(&row->history, row->history.length - count);
        row->finished = has_ended(row);
    }
}

pd_outcome pd_row_check(const pd_row *row, size_t vocab)
{
    const pd_settings *settings = row->settings;
    if ((size_t)settings->largest_token >= vocab) {
        return (pd_outcome){PD_BAD_TOKEN, settings->largest_token, settings->largest_token_field};
    }
    /* A prompt may hold ids that the model reads but never predicts, such as an image's. */
    const bool edits_prompt_tokens =
        settings->repetition_penalty != 1 || settings->frequency_penalty != 0 ||
        settings->presence_penalty != 0 || settings->no_repeat_ngram_size != 0;
    const size_t first = edits_prompt_tokens ? 0 : row->history.prompt_length;
    int32_t outside = pd_history_outside(&row->history, first, vocab);
    return outside < 0 ? PD_SUCCESS : (pd_outcome){PD_BAD_TOKEN, outside, "history"};
}
