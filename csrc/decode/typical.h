/* Typical sampling orders tokens by |-ln p - H|. That is the distance of a token's log-weight from
 * the mean log-weight, so the tokens within some distance are those in a range of values. */
#ifndef PD_TYPICAL_H
#define PD_TYPICAL_H

#include "decode/band.h"

typedef struct {
    float low, high; /* empty if low > high */
} pd_range;

static inline double pd_typical_distance(const pd_deferred *cut, float value)
{
    const double log_weight = ((double)value - cut->curve.top) * cut->curve.scale;
    return fabs(log_weight - cut->moments.weighted / cut->moments.total);
}

/* The values of the cut's band that are at most this far from the mean. */
pd_range pd_typical_range(const pd_deferred *cut, double distance);

/* Makes the cut, in float64. Only the band's temperature may have changed since it was described.
 */
void pd_keep_typical(pd_band *band, const pd_deferred *cut);

#endif
