/* Mirostat and adaptive-p steer each step by the tokens that they drew before. */
#ifndef PD_FEEDBACK_H
#define PD_FEEDBACK_H

#include "decode/band.h"
#include "decode/row.h"

/* The row's state once a token of this value has been drawn from the band. */
pd_carried pd_feedback_after(const pd_band *band, const pd_row *row, float value);

#endif
