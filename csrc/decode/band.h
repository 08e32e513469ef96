/* The survivors of the stages so far: the view's values from a floor up, at a temperature.
 *
 * Most filters only raise the floor (cuts.h). One that splits a tie, or removes tokens from the
 * top, bans those tokens in the view. */
#ifndef PD_BAND_H
#define PD_BAND_H

#include <math.h>

#include "decode/rank.h"
#include "decode/settings.h"
#include "decode/view.h"

/* What a stage leaves for the draw to settle: see lazy.h, p_less.h, eta.h and heat.h. */
typedef struct {
    enum {
        PD_NO_CUT,
        PD_BY_RANK,
        PD_BY_TYPICALITY,
        PD_BY_MEAN,
        PD_BY_ENTROPY,
        PD_BY_HEAT
    } kind;
    pd_curve curve; /* the band at the stage's own place in the order */
    double share;
    pd_moments moments; /* for a cut by typicality; only near ones until it is made */
    float sure; /* a cut by mean or entropy keeps the values from here up, and perhaps more */
    const pd_settings *settings; /* of eta, or of a dynamic temperature */
} pd_deferred;

/* Adaptive-p, where `total` is above 0: see bell.h. */
typedef struct {
    double total, peak;
} pd_bell;

typedef struct {
    pd_view *view;
    float top, floor; /* both finite, and `top` is a survivor's value */
    double temperature;
    size_t keep;   /* the fewest survivors that a filter may leave */
    int32_t alone; /* the only survivor, where that is known; else -1 */
    pd_deferred deferred;
    pd_bell bell;
} pd_band;

/* False when every token is banned. If some are +inf, they alone survive, with the value 0. */
bool pd_band_open(pd_band *band, pd_view *view, size_t keep);

static inline pd_curve pd_band_curve(const pd_band *band)
{
    /* At 1e300 the closest two floats are already infinitely far apart. */
    return (pd_curve){band->top, band->floor, fmin(1 / band->temperature, 1e300)};
}

/* The band as the stage of its deferred cut saw it. */
static inline pd_band pd_band_before_deferred(const pd_band *band)
{
    pd_band earlier = *band;
    earlier.floor = band->deferred.curve.floor;
    earlier.temperature = 1 / band->deferred.curve.scale;
    return earlier;
}

/* The logarithm of a survivor's weight, which is 1 at the top. */
static inline double pd_band_log_weight(const pd_band *band, float value)
{
    return ((double)value - band->top) / band->temperature;
}

/* The value at which a token would have this weight. No token weighs more than 1, which the sum
 * alone would lose when the top is huge beside the temperature. */
static inline double pd_band_value_of(const pd_band *band, double weight)
{
    return weight > 1 ? INFINITY : band->top + band->temperature * log(weight);
}

static inline double pd_entropy(pd_moments moments)
{
    return log(moments.total) - moments.weighted / moments.total;
}

/* How far the mean log-weight from near moments may be off. */
static inline double pd_mean_error(pd_moments near)
{
    return 2.1 * PD_MASS_ERROR * fabs(near.weighted / near.total) + PD_DROPPED;
}

static inline double pd_entropy_error(pd_moments near)
{
    return 1.1 * PD_MASS_ERROR + pd_mean_error(near);
}

/* The lowest float that is at least `value`, held between the floor and the top. */
float pd_band_round(const pd_band *band, double value);
/* A value that just the survivors with at least this probability reach; above the top if none has.
 */
double pd_band_value_with(const pd_band *band, double probability);
/* The population standard deviation of the survivors' values. */
double pd_band_deviation(const pd_band *band);
/* How many tokens have at least this value. */
size_t pd_band_count(const pd_band *band, float low);
pd_moments pd_band_moments(const pd_band *band);
/* Their `total` alone. */
double pd_band_total(const pd_band *band);
/* The same sums in float32, with no count. The band's curve must fit that. */
pd_moments pd_band_near_moments(const pd_band *band);
/* Whether a floor anywhere from `low` to `high` would leave the same survivors. */
bool pd_band_is_bare(const pd_band *band, double low, double high);
/* Puts the keys of the tokens from `low` up into the scratch's keys, by id. Returns how many. */
size_t pd_band_collect(const pd_band *band, float low);
/* Puts the weights of the first `count` keys into the scratch's weights. */
void pd_band_weigh(const pd_band *band, size_t count);
/* Collects at least the first `count` ranks, and returns the key of the last of those. */
uint64_t pd_band_key_of_rank(const pd_band *band, size_t count, size_t *collected);
/* Collects the first `count` ranks, or all if there are fewer, best first. Returns how many. */
size_t pd_band_best(const pd_band *band, size_t count);

/* Removes the values above `high`, which must leave a survivor. */
void pd_band_lower_ceiling(pd_band *band, float high);
/* At 0, only the best token stays. */
void pd_band_set_temperature(pd_band *band, double temperature);
/* Bans those of the first `count` collected keys that lie in [low, high]. */
void pd_band_ban_keys(pd_band *band, size_t count, uint64_t low, uint64_t high);

#endif
