#include "decode/eta.h"

#include "decode/cuts.h"
#include "decode/filters.h"

static double threshold(const pd_band *band, double cutoff, pd_moments sums, double error)
{
    const double least = fmin(cutoff, sqrt(cutoff) * exp(-pd_entropy(sums)));
    return pd_band_value_of(band, least * (sums.total * exp(error)));
}

pd_status pd_eta_cutoff(pd_band *band, const pd_context *context)
{
    const double cutoff = context->settings->eta_cutoff;
    const pd_curve curve = pd_band_curve(band);
    if (pd_curve_fits_float(curve)) {
        const pd_moments near = pd_band_near_moments(band);
        const double error = pd_entropy_error(near) + 1.1 * PD_MASS_ERROR;
        const double low = threshold(band, cutoff, near, -error);
        const double high = threshold(band, cutoff, near, error);
        if (context->may_defer_tail && high <= band->top) {
            band->deferred = (pd_deferred){.kind = PD_BY_ENTROPY,
                                           .curve = curve,
                                           .sure = pd_band_round(band, high),
                                           .settings = context->settings};
        }
        if (band->deferred.kind == PD_BY_ENTROPY || pd_band_is_bare(band, low, high)) {
            pd_band_raise_floor(band, low);
            return PD_OK;
        }
    }
    pd_band_raise_floor(band, threshold(band, cutoff, pd_band_moments(band), 0));
    return PD_OK;
}

pd_runner pd_race_eta(pd_band *band, const pd_noise *noise)
{
    pd_runner winner = pd_race_winner(band, noise);
    if (winner.value < band->deferred.sure) {
        const pd_band earlier = pd_band_before_deferred(band);
        const double cutoff = band->deferred.settings->eta_cutoff;
        pd_band_raise_floor(band, threshold(&earlier, cutoff, pd_band_moments(&earlier), 0));
        winner = pd_race_winner(band, noise);
    }
    return winner;
}
