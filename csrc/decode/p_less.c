#include "decode/p_less.h"

#include <float.h>

#include "decode/cuts.h"
#include "decode/filters.h"

typedef enum {
    ROUGH,
    FLOAT32,
    FLOAT64
} precision;

/* The survivors' values under `low` go, and those from `high` up stay. */
typedef struct {
    float low, high;
} threshold;

static pd_powers sum_powers(const pd_band *band, precision how)
{
    if (how == FLOAT64) {
        pd_band squared = *band;
        squared.temperature = fmax(band->temperature / 2, DBL_MIN);
        return (pd_powers){pd_band_total(band), pd_band_total(&squared)};
    }
    const pd_kernels *kernels = band->view->kernels;
    pd_powers sum = {0, 0};
    pd_walk walk;
    for (pd_walk_start(&walk, band->view, band->floor, INFINITY); pd_walk_next(&walk);) {
        const pd_powers part = (how == ROUGH ? kernels->rough_powers : kernels->powers)(
            walk.blocks, walk.count, pd_band_curve(band));
        sum.total += part.total;
        sum.squares += part.squares;
    }
    return sum;
}

static threshold threshold_of(const pd_band *band, precision how)
{
    const pd_powers sum = sum_powers(band, how);
    const double weight = (1 - PD_SLACK) * sum.squares / sum.total;
    const double error = how == FLOAT64 ? 1 : 1 + 4 * PD_MASS_ERROR;
    const double rough = how == ROUGH ? PD_ROUGHNESS : 1;
    return (threshold){
        pd_band_round(band, pd_band_value_of(band, weight / (error * rough * rough))),
        pd_band_round(band, pd_band_value_of(band, weight * error * rough))};
}

pd_status pd_p_less(pd_band *band, const pd_context *context)
{
    const pd_curve curve = pd_band_curve(band);
    const precision first = !pd_curve_fits_float(curve) ? FLOAT64
                            : context->may_defer_tail   ? ROUGH
                                                        : FLOAT32;
    threshold cut = threshold_of(band, first);
    if (first == ROUGH) {
        band->deferred = (pd_deferred){.kind = PD_BY_MEAN, .curve = curve, .sure = cut.high};
    } else if (first == FLOAT32 && pd_band_count(band, cut.low) != pd_band_count(band, cut.high)) {
        cut = threshold_of(band, FLOAT64);
    }
    pd_band_raise_floor(band, cut.low);
    return PD_OK;
}

pd_runner pd_race_p_less(pd_band *band, const pd_noise *noise)
{
    const pd_band earlier = pd_band_before_deferred(band);
    pd_runner winner = pd_race_winner(band, noise);
    float sure = band->deferred.sure;
    for (precision how = FLOAT32; how <= FLOAT64 && winner.value < sure; how++) {
        const threshold cut = threshold_of(&earlier, how);
        sure = cut.high;
        if (winner.value < cut.low) {
            band->floor = cut.low;
            winner = pd_race_winner(band, noise);
        }
    }
    return winner;
}
