/* Temperature, and the filters that keep a row's first ranks. */
#include "decode/filters.h"

#include "decode/cuts.h"
#include "decode/heat.h"

pd_status pd_temperature(pd_band *band, const pd_context *context)
{
    const pd_settings *settings = context->settings;
    if (settings->dynatemp_range == 0) {
        pd_band_set_temperature(band, settings->temperature);
    } else if (context->may_defer_any && pd_curve_fits_float(pd_band_curve(band))) {
        band->deferred =
            (pd_deferred){.kind = PD_BY_HEAT, .curve = pd_band_curve(band), .settings = settings};
    } else {
        pd_band_set_temperature(band, pd_dynamic_temperature(band, settings));
    }
    return PD_OK;
}

/* Top-n-sigma (Tang et al. 2024). Both sides scale alike, so the temperature plays no part. */
pd_status pd_top_n_sigma(pd_band *band, const pd_context *context)
{
    pd_band_raise_floor(band, band->top - context->settings->top_n_sigma * pd_band_deviation(band));
    return PD_OK;
}

/* Top-h (Baghaei Potraghloo et al. 2025), over the first 100 ranks as in transformers. */
pd_status pd_top_h(pd_band *band, const pd_context *context)
{
    enum {
        RANKS = 100
    };
    const uint64_t *keys = band->view->scratch->keys;
    const double *weights = band->view->scratch->weights;
    const size_t count = pd_band_best(band, RANKS);
    pd_band_weigh(band, count);
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        total += weights[i];
    }
    const double log_total = log(total);
    double running[RANKS];
    double entropy = 0;
    for (size_t i = 0; i < count; i++) {
        const double surprise = log_total - pd_band_log_weight(band, pd_key_value(keys[i]));
        entropy += weights[i] > 0 ? weights[i] / total * surprise : 0;
        running[i] = entropy;
    }
    size_t kept = 0;
    while (kept < count && running[kept] <= context->settings->top_h * entropy) {
        kept++;
    }
    pd_band_keep_first(band, kept, false);
    return PD_OK;
}

/* Top-k (Fan et al. 2018). */
pd_status pd_top_k(pd_band *band, const pd_context *context)
{
    const pd_settings *settings = context->settings;
    pd_band_keep_first(band, settings->top_k, settings->top_k_ties == PD_TIES_KEEP);
    return PD_OK;
}

/* Top-p (Holtzman et al. 2020). Checking the one token that wins is far cheaper than the cut. */
pd_status pd_top_p(pd_band *band, const pd_context *context)
{
    const double share = context->settings->top_p - PD_SLACK;
    if (share <= 0) {
        pd_band_keep_first(band, 1, false);
    } else if (context->may_defer_tail && pd_curve_fits_float(pd_band_curve(band))) {
        band->deferred =
            (pd_deferred){.kind = PD_BY_RANK, .curve = pd_band_curve(band), .share = share};
    } else {
        pd_band_keep_mass(band, share);
    }
    return PD_OK;
}

/* Min-p (Nguyen et al. 2024). p >= m * max p is a threshold on the logit, so no exponential is
 * needed. */
pd_status pd_min_p(pd_band *band, const pd_context *context)
{
    pd_band_raise_floor(band, pd_band_value_of(band, context->settings->min_p * (1 - PD_SLACK)));
    return PD_OK;
}

/* Epsilon sampling (Hewitt et al. 2022). */
pd_status pd_epsilon_cutoff(pd_band *band, const pd_context *context)
{
    pd_band_raise_floor(band, pd_band_value_with(band, context->settings->epsilon_cutoff));
    return PD_OK;
}
