/* The edits: biases, penalties, bans and forced tokens, in float32 and in their fixed order. */
#ifndef PD_EDITS_H
#define PD_EDITS_H

#include "decode/row.h"
#include "decode/view.h"

pd_status pd_apply_edits(pd_view *view, pd_row *row);

/* For a row that the edits leave empty: applies them to a view that has had none, and names the one
 * that emptied it. That is "logits" if it was empty already. */
const char *pd_blame_edits(pd_view *view, pd_row *row);

#endif
