#include "decode/feedback.h"

#include "decode/cuts.h"
#include "decode/filters.h"

static double mu_of(const pd_row *row)
{
    const double mu = pd_row_carried(row).mu;
    return isnan(mu) ? 2 * row->settings->mirostat_tau : mu;
}

static double mean_of(const pd_row *row)
{
    const double mean = pd_row_carried(row).mean;
    return isnan(mean) ? row->settings->adaptive_p_target : mean;
}

/* The k at which top-k on a Zipf law, fitted to the first 100 ranks, has the surprise mu. */
static size_t mirostat_count(const pd_band *band, double mu)
{
    const uint64_t *keys = band->view->scratch->keys;
    const size_t count = pd_band_best(band, 100);
    double products = 0;
    double squares = 0;
    for (size_t i = 1; i < count; i++) {
        const double step = log((double)(i + 1) / (double)i);
        products += step * ((double)pd_key_value(keys[i - 1]) - pd_key_value(keys[i]));
        squares += step * step;
    }
    if (products == 0) {
        return SIZE_MAX;
    }
    const double zipf = products / squares / band->temperature;
    const double log_vocab = log((double)band->view->vocab);
    const double scale = zipf == 1 ? 1 / log_vocab : (1 - zipf) / expm1((1 - zipf) * log_vocab);
    const double k = exp((log(scale) + mu / LOG2_E) / zipf);
    return k >= (double)band->view->vocab ? SIZE_MAX : k > 1 ? (size_t)k : 1;
}

/* Mirostat (Basu et al. 2021). */
pd_status pd_mirostat(pd_band *band, const pd_context *context)
{
    const double mu = mu_of(context->row);
    if (context->settings->mirostat == 1) {
        pd_band_keep_first(band, mirostat_count(band, mu), false);
    } else {
        pd_band_raise_floor(band, pd_band_value_with(band, exp2(-mu)));
    }
    return PD_OK;
}

/* Adaptive-p, from llama.cpp: favours the tokens whose probability would bring the running mean of
 * those drawn back to the target. */
pd_status pd_adaptive_p(pd_band *band, const pd_context *context)
{
    const double aim = 2 * context->settings->adaptive_p_target - mean_of(context->row);
    band->bell = (pd_bell){.total = pd_band_total(band), .peak = fmin(fmax(aim, 0), 1)};
    return PD_OK;
}

pd_carried pd_feedback_after(const pd_band *band, const pd_row *row, float value)
{
    const pd_settings *settings = row->settings;
    const double log_weight = pd_band_log_weight(band, value);
    pd_carried next = pd_row_carried(row);
    if (settings->mirostat) {
        const double surprise = (log(pd_band_total(band)) - log_weight) * LOG2_E;
        next.mu = mu_of(row) - settings->mirostat_eta * (surprise - settings->mirostat_tau);
    } else {
        const double p = band->bell.total > 0 ? exp(log_weight) / band->bell.total : 1;
        next.mean =
            settings->adaptive_p_decay * mean_of(row) + (1 - settings->adaptive_p_decay) * p;
    }
    return next;
}
