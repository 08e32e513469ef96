#include "decode/thinking.h"

static bool ends_with(const pd_history *history, pd_tokens tokens)
{
    return pd_history_ends_with(history, tokens.ids, tokens.count);
}

/* Reads the tokens that came since the last call. The markers themselves are not counted. */
static void catch_up(pd_row *row)
{
    const pd_settings *settings = row->settings;
    pd_thinking *state = &row->history.thinking;
    pd_history read = row->history;
    while (state->read < row->history.length) {
        read.length = ++state->read;
        if (!state->inside && ends_with(&read, settings->thinking_start_ids)) {
            state->inside = true;
            state->marked = read.length;
            state->opened = read.length > read.prompt_length ? read.length : read.prompt_length;
        } else if (state->inside && ends_with(&read, settings->thinking_end_ids)) {
            const size_t closed = read.length - settings->thinking_end_ids.count;
            state->inside = false;
            state->marked = read.length;
            state->spent += closed > state->opened ? closed - state->opened : 0;
        }
    }
}

pd_tokens pd_thinking_forced(pd_row *row)
{
    const pd_settings *settings = row->settings;
    const pd_tokens close = settings->thinking_close_ids;
    if (close.count == 0) {
        return close;
    }
    catch_up(row);
    const pd_thinking *state = &row->history.thinking;
    const size_t left =
        settings->thinking_budget > state->spent ? settings->thinking_budget - state->spent : 0;
    if (!state->inside || row->history.length - state->opened < left) {
        return (pd_tokens){0};
    }
    const size_t overrun = row->history.length - state->opened - left;
    size_t done = overrun < close.count ? overrun : close.count - 1;
    while (!pd_history_ends_with(&row->history, close.ids, done)) {
        done--;
    }
    return (pd_tokens){close.ids + done, 1};
}
