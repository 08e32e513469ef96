/* Draws from a band whose last cut by mass, top-p or typical, was deferred.
 *
 * Race first, then check the winner: it stands if the mass that comes before it in the cut's order
 * is under the share. If it is out, so is all that comes after it, and the rest race again on the
 * same noise. The check is in float32, and decides only where its error cannot matter; otherwise
 * the cut is made in float64 after all. */
#ifndef PD_LAZY_H
#define PD_LAZY_H

#include "decode/race.h"

pd_runner pd_race_deferred(pd_band *band, const pd_noise *noise);

#endif
