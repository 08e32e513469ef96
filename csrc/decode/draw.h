/* One row, from logits to a token or to its whole distribution. Nothing here changes the row. */
#ifndef PD_DRAW_H
#define PD_DRAW_H

#include "decode/race.h"
#include "decode/row.h"

/* A row after its edits and stages. It points into itself, so it cannot be copied. */
typedef struct {
    pd_view view;
    pd_band band;
    pd_noise noise;
} pd_prepared;

/* With `lazy`, the result is good for pd_draw only, and can cost far less. */
pd_outcome pd_prepare(pd_prepared *prepared, pd_scratch *scratch, pd_row *row, pd_logits logits,
                      pd_mask mask, bool lazy);

pd_runner pd_draw(pd_prepared *prepared);

#endif
