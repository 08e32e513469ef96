#include "decode/row.h"

#include <math.h>
#include <stdlib.h>

void pd_row_free(pd_row *row)
{
    pd_history_free(&row->history);
    free(row->trail);
    row->trail = NULL;
}

pd_status pd_row_reserve_trail(pd_row *row, size_t length)
{
    if (length > row->trail_capacity) {
        pd_carried *trail = realloc(row->trail, 2 * length * sizeof *trail);
        if (!trail) {
            return PD_NO_MEMORY;
        }
        row->trail = trail;
        row->trail_capacity = 2 * length;
    }
    return PD_OK;
}

pd_status pd_row_copy(pd_row *copy, const pd_row *row)
{
    *copy = *row;
    copy->trail = NULL;
    copy->trail_length = copy->trail_capacity = 0;
    pd_status status = pd_history_copy(&copy->history, &row->history);
    status = status == PD_OK ? pd_row_reserve_trail(copy, row->trail_length) : status;
    for (; status == PD_OK && copy->trail && copy->trail_length < row->trail_length;
         copy->trail_length++) {
        copy->trail[copy->trail_length] = row->trail[copy->trail_length];
    }
    return status;
}

pd_status pd_row_reserve(pd_row *row, size_t count)
{
    const pd_status status = pd_history_reserve(&row->history, count);
    return status == PD_OK && row->settings->carries_state
               ? pd_row_reserve_trail(row, row->trail_length + 1)
               : status;
}

pd_carried pd_row_carried(const pd_row *row)
{
    return row->trail_length ? row->trail[row->trail_length - 1] : (pd_carried){0, NAN, NAN};
}

void pd_row_configure(pd_row *row, const pd_settings *settings)
{
    row->settings = settings;
    row->history.thinking = (pd_thinking){0};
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

void pd_row_commit(pd_row *row, int32_t token)
{
    pd_row_accept(row, token);
    if (row->settings->carries_state) {
        row->trail[row->trail_length++].generated = (double)pd_history_generated(&row->history);
    }
}

void pd_row_rewind(pd_row *row, size_t count)
{
    if (count > 0) {
        pd_history_cut(&row->history, row->history.length - count);
        row->finished = has_ended(row);
    }
    while (row->trail_length > 0 &&
           pd_row_carried(row).generated > (double)pd_history_generated(&row->history)) {
        row->trail_length--;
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
        settings->presence_penalty != 0 || settings->no_repeat_ngram_size != 0 ||
        settings->dry_multiplier != 0;
    const size_t first = edits_prompt_tokens ? 0 : row->history.prompt_length;
    int32_t outside = pd_history_outside(&row->history, first, vocab);
    return outside < 0 ? PD_SUCCESS : (pd_outcome){PD_BAD_TOKEN, outside, "history"};
}
