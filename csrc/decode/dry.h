/* DRY, "don't repeat yourself" (Weidmann 2024): a token that would lengthen a repetition loses
 * more, the longer that repetition already is. */
#ifndef PD_DRY_H
#define PD_DRY_H

#include "decode/row.h"
#include "decode/view.h"

pd_status pd_apply_dry(pd_view *view, pd_row *row);

#endif
