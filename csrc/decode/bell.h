/* Adaptive-p replaces each survivor's value by a bell-shaped function of its probability. The race
 * applies it only to the tokens that it looks at, in float64. */
#ifndef PD_BELL_H
#define PD_BELL_H

#include "decode/band.h"

#define PD_BELL_TOP 5

double pd_bell_value(const pd_band *band, float value);
/* The new values, or -inf below the floor. With `upper`, the highest that any value up to each
 * gets. */
void pd_bell_apply(const pd_band *band, const float *values, size_t count, bool upper, float *out);
/* Writes the new values into the view, which leaves an ordinary band. */
void pd_bell_settle(pd_band *band);

#endif
