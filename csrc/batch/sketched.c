#include "batch/sketched.h"

#include <stdlib.h>
#include <string.h>

#include "batch/threads.h"
#include "decode/bounded.h"
#include "kernels/float_mode.h"

/* What a row costs, at least, as the number of logits that a scan reads in that time. */
#define SCANS_FOR_A_ROW 8

typedef struct {
    pd_sketched *request;
    const size_t *rows;
    size_t most_computed;
    float *upper, *lower; /* each row in whole blocks */
    atomic_bool failed;
} group;

typedef struct {
    group *all;
    pd_scratch *scratch;
    size_t row;
} member;

static bool compute(void *context, const int32_t *tokens, size_t count, float *out)
{
    const member *own = context;
    pd_sketched *request = own->all->request;
    const pd_product *layer = &request->sketch.layer;
    float *spare =
        pd_scratch_spare(own->scratch, pd_product_at_scratch(layer->linear.depth) * sizeof *spare);
    const size_t computed = atomic_fetch_add(&request->computed, count) + count;
    if (!spare || own->all->failed || computed > own->all->most_computed) {
        return false;
    }
    pd_product_at(layer, own->scratch->kernels, own->row, tokens, count, spare, out);
    return true;
}

static void draw_row(void *context, size_t place, pd_scratch *scratch)
{
    group *all = context;
    const pd_sketched *request = all->request;
    const pd_product *layer = &request->sketch.layer;
    const size_t row = all->rows[place];
    const size_t first = place * pd_round_up(layer->linear.outputs);
    member own = {all, scratch, row};
    const pd_bounded logits = {all->upper + first, all->lower + first, layer->linear.outputs,
                               compute, &own};
    request->tokens[row] = !scratch || all->failed
                               ? -1
                               : pd_draw_bounded(scratch, &request->rows[row], &logits,
                                                 pd_batch_mask(request->batch, row));
    if (request->tokens[row] < 0) {
        all->failed = true;
    }
}

static bool write_bounds(const group *all, size_t count, float *hidden, int16_t *values)
{
    const pd_sketched *request = all->request;
    const pd_product *layer = &request->sketch.layer;
    const size_t stride = pd_round_up(layer->linear.depth);
    pd_state states[PD_SKETCHED_ROWS];
    bool fit = true;
    const pd_float_mode mode = pd_keep_subnormals();
    for (size_t i = 0; fit && i < count; i++) {
        const size_t offset = all->rows[i] * layer->linear.depth * pd_dtype_size(layer->dtype);
        pd_get_kernels()->widen(layer->x + offset, layer->dtype, layer->linear.depth, hidden);
        fit = pd_round_state(&request->sketch, hidden, request->typical, values + i * stride,
                             &states[i]);
    }
    pd_restore_float_mode(mode);
    pd_bounding job = {.sketch = &request->sketch,
                       .centre = request->centre,
                       .states = states,
                       .rows = count,
                       .upper = all->upper,
                       .lower = all->lower};
    pd_plan_bounding(&job);
    return fit && pd_run_work(&job.work, request->threads);
}

bool pd_draw_sketched(pd_sketched *request, const size_t *rows, size_t count)
{
    const size_t vocab = request->sketch.layer.linear.outputs;
    const size_t bounds = count * pd_round_up(vocab);
    const size_t depth = pd_round_up(request->sketch.layer.linear.depth);
    float *memory = aligned_alloc(64, (2 * bounds + (1 + count) * depth) * sizeof *memory);
    if (!memory) {
        return false;
    }
    group all = {.request = request,
                 .rows = rows,
                 .most_computed = request->computed + pd_whole_cost(vocab, count),
                 .upper = memory,
                 .lower = memory + bounds};
    float *hidden = memory + 2 * bounds;
    all.failed = !write_bounds(&all, count, hidden, (int16_t *)(hidden + depth));
    if (!all.failed) {
        pd_run_rows(draw_row, &all, 0, count, vocab, SCANS_FOR_A_ROW * vocab);
    }
    free(memory);
    return !all.failed;
}
