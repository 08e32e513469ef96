#include "decode/stages.h"

static void apply_temperature(pd_band *band, const pd_context *context)
{
    if (context->settings->temperature == 0) {
        pd_band_keep_best(band);
    } else {
        band->temperature = context->settings->temperature;
    }
}

/* Top-k (Fan et al. 2018). */
static void keep_top_k(pd_band *band, const pd_context *context)
{
    const pd_settings *settings = context->settings;
    size_t count = settings->top_k > band->keep ? settings->top_k : band->keep;
    pd_band_keep_first(band, count, settings->top_k_ties == PD_TIES_KEEP);
}

/* Top-p (Holtzman et al. 2020). Checking the one token that wins is far cheaper than the cut. */
static void keep_top_p(pd_band *band, const pd_context *context)
{
    const double share = context->settings->top_p - PD_SLACK;
    if (share <= 0) {
        pd_band_keep_first(band, band->keep, false);
    } else if (context->may_defer && pd_curve_fits_float(pd_band_curve(band))) {
        band->deferred = (pd_deferred){true, pd_band_curve(band), share};
    } else {
        pd_band_keep_mass(band, share);
    }
}

/* Min-p (Nguyen et al. 2024). p >= m * max p is a threshold on the logit, so no exponential is
 * needed. */
static void keep_min_p(pd_band *band, const pd_context *context)
{
    double drop = band->temperature * log(context->settings->min_p * (1 - PD_SLACK));
    pd_band_raise_floor(band, band->top + drop);
}

static const struct {
    const char *name;
    void (*apply)(pd_band *band, const pd_context *context);
    /* It looks at the top alone, so it does the same whether or not lower ranks were cut. */
    bool ignores_tail;
} stages[] = {
    {"temperature", apply_temperature, true},
    {"top_k", keep_top_k, false},
    {"top_p", keep_top_p, false},
    {"min_p", keep_min_p, true},
};

int pd_stage_index(const char *name)
{
    for (size_t i = 0; i < sizeof stages / sizeof *stages; i++) {
        if (strcmp(stages[i].name, name) == 0) {
            return (int)i;
        }
    }
    return -1;
}

void pd_apply_stages(pd_band *band, const pd_settings *settings, const pd_noise *noise, bool lazy)
{
    size_t last_to_see_tail = 0;
    for (size_t i = 0; i < settings->stage_count; i++) {
        last_to_see_tail = stages[settings->order[i]].ignores_tail ? last_to_see_tail : i;
    }
    for (size_t i = 0; i < settings->stage_count && band->alone < 0; i++) {
        pd_context context = {settings, noise, lazy && band->keep == 1 && i == last_to_see_tail};
        stages[settings->order[i]].apply(band, &context);
    }
}
