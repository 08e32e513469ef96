#include "decode/dry.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "decode/repeats.h"

static bool is_breaker(const pd_settings *settings, int32_t token)
{
    const pd_tokens breakers = settings->dry_breaker_tokens;
    return breakers.count &&
           bsearch(&token, breakers.ids, breakers.count, sizeof token, pd_compare_tokens);
}

/* The number of tokens since the last breaker that lies in the window, up to `most`. */
static size_t since_breaker(const pd_row *row, size_t first, size_t most)
{
    const pd_sequences longer = row->settings->dry_sequence_breakers;
    pd_history window = {.tokens = row->history.tokens + first,
                         .length = row->history.length - first};
    for (size_t since = 0; since < most; since++, window.length--) {
        bool broken = is_breaker(row->settings, window.tokens[window.length - 1]);
        for (size_t i = 0; i < longer.count && !broken; i++) {
            broken = pd_history_ends_with(&window, longer.items[i].ids, longer.items[i].count);
        }
        if (broken) {
            return since;
        }
    }
    return most;
}

static void penalise(pd_view *view, const pd_settings *settings, int32_t token, size_t length)
{
    const float value = pd_view_get(view, token);
    if (length >= settings->dry_allowed_length && isfinite(value) && !is_breaker(settings, token)) {
        const double excess = (double)(length - settings->dry_allowed_length);
        const float power = (float)pow((double)(float)settings->dry_base, excess);
        const float lowered = value - (float)settings->dry_multiplier * power;
        pd_view_set(view, token, fmaxf(lowered, -FLT_MAX));
    }
}

pd_status pd_apply_dry(pd_view *view, pd_row *row)
{
    const pd_settings *settings = row->settings;
    if ((float)settings->dry_multiplier == 0) {
        return PD_OK;
    }
    const size_t length = row->history.length;
    const size_t first =
        settings->dry_window ? length - pd_min_size(settings->dry_window, length) : 0;
    pd_repeat *repeats = NULL;
    size_t found = 0;
    const pd_status status =
        pd_find_repeats(&row->history, view->scratch, first, length, &repeats, &found);

    /* Of the repeats that one token followed, the longest counts. */
    int32_t *longest_for = view->scratch->undecided;
    size_t longest = 0;
    size_t count = 0;
    for (size_t i = 0; i < found; i++) {
        if ((size_t)repeats[i].length >= settings->dry_allowed_length) {
            longest = (size_t)repeats[i].length > longest ? (size_t)repeats[i].length : longest;
            longest_for[repeats[i].next] = 0;
            repeats[count++] = repeats[i];
        }
    }
    for (size_t i = 0; i < count; i++) {
        int32_t *best = &longest_for[repeats[i].next];
        *best = repeats[i].length > *best ? repeats[i].length : *best;
    }
    const size_t limit = count ? since_breaker(row, first, longest) : 0;
    for (size_t i = 0; i < count; i++) {
        int32_t *best = &longest_for[repeats[i].next];
        if (*best > 0) {
            penalise(view, settings, repeats[i].next, pd_min_size((size_t)*best, limit));
            *best = 0;
        }
    }
    return status;
}
