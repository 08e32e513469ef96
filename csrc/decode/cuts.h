/* The cuts that raise a band's floor: by value, by rank and by mass. None leaves fewer than the
 * band's `keep` survivors. */
#ifndef PD_CUTS_H
#define PD_CUTS_H

#include "decode/band.h"

/* Keeps the values of at least `low`, or more by rank if those are too few. */
void pd_band_raise_floor(pd_band *band, double low);
/* Keeps the first `count` ranks, or more if those are too few; with `ties`, also all that equal the
 * last of them. */
void pd_band_keep_first(pd_band *band, size_t count, bool ties);
/* Keeps the tokens whose higher ranks hold less than this share of the mass. */
void pd_band_keep_mass(pd_band *band, double share);

#endif
