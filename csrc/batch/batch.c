#include "batch/batch.h"

#include <stdlib.h>

static ptrdiff_t row_offset(const pd_layout *layout, size_t row)
{
    ptrdiff_t offset = 0;
    for (int axis = layout->axes - 1; axis > 0; axis--) {
        offset += (ptrdiff_t)(row % layout->shape[axis]) * layout->strides[axis];
        row /= layout->shape[axis];
    }
    return layout->axes ? offset + (ptrdiff_t)row * layout->strides[0] : 0;
}

pd_logits pd_batch_logits(const pd_batch *batch, size_t row)
{
    pd_logits logits = batch->logits;
    logits.data +=
        row_offset(&batch->logits_layout, batch->picks ? (size_t)batch->picks[row] : row);
    return logits;
}

pd_mask pd_batch_mask(const pd_batch *batch, size_t row)
{
    pd_mask mask = batch->mask;
    if (mask.data) {
        mask.data += row_offset(&batch->mask_layout, row);
    }
    return mask;
}

void pd_batch_fail(pd_batch *batch, size_t row, pd_outcome outcome)
{
    if (!batch->outcomes) {
        pd_outcome *none = NULL;
        pd_outcome *fresh = calloc(batch->rows, sizeof *fresh);
        if (!atomic_compare_exchange_strong(&batch->outcomes, &none, fresh)) {
            free(fresh);
        }
    }
    if (batch->outcomes && outcome.status != PD_NO_MEMORY) {
        batch->outcomes[row] = outcome;
    } else {
        batch->out_of_memory = true;
    }
}
