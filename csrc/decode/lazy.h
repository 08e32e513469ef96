/* Draws from a band whose last cut by mass was deferred.
 *
 * Race first, then check the winner: it stands if the mass ranked above it is under the share. If
 * it is out, so is every lower rank, and the rest race again on the same noise. The check is in
 * float32, and decides only where its error cannot matter; otherwise the cut is made in float64
 * after all. */
#ifndef PD_LAZY_H
#define PD_LAZY_H

#include "decode/race.h"

pd_runner pd_race_deferred(pd_band *band, const pd_noise *noise);

#endif
