#include "batch/head.h"

#include "decode/distribution.h"
#include "model/product.h"

static double add_logs(double a, double b)
{
    if (isnan(a) || isnan(b) || (a == -INFINITY && b == -INFINITY)) {
        return a + b;
    }
    return fmax(a, b) + log1p(exp(-fabs(a - b)));
}

static void copy_row(pd_scratch *scratch, pd_logits row, float *out)
{
    pd_view view;
    const bool clean = pd_view_open(&view, scratch, row, PD_NO_MASK).status == PD_OK;
    for (size_t block = 0; block < view.blocks; block++) {
        float buffer[PD_BLOCK];
        memcpy(out + block * PD_BLOCK, pd_view_block(&view, block, buffer),
               pd_min_size(row.vocab - block * PD_BLOCK, PD_BLOCK) * sizeof *out);
    }
    out[0] = clean ? out[0] : NAN;
}

static bool is_contiguous(const pd_batch *weight)
{
    const pd_logits row = weight->logits;
    const ptrdiff_t size = (ptrdiff_t)pd_dtype_size(row.dtype);
    return row.dtype != PD_FLOAT64 && row.stride == size &&
           weight->logits_layout.strides[0] == (ptrdiff_t)row.vocab * size;
}

/* The layer of some tokens, on weights where the caller keeps them if possible, else in `buffer`.
 */
static pd_linear tile_of(const pd_batch *weight, size_t first, size_t count, pd_scratch *scratch,
                         float *buffer)
{
    const pd_logits start = pd_batch_logits(weight, first);
    pd_linear tile = {
        .weight = start.data, .dtype = start.dtype, .depth = start.vocab, .outputs = count};
    if (!is_contiguous(weight)) {
        for (size_t i = 0; i < count; i++) {
            copy_row(scratch, pd_batch_logits(weight, first + i), buffer + i * start.vocab);
        }
        tile.weight = (const char *)buffer;
        tile.dtype = PD_FLOAT32;
    }
    return tile;
}

static double log_sum_exp(pd_scratch *scratch, const float *logits, size_t count,
                          double temperature)
{
    pd_view view;
    pd_band band;
    const pd_logits row = {(const char *)logits, sizeof(float), count, PD_FLOAT32};
    if (pd_view_open(&view, scratch, row, PD_NO_MASK).status != PD_OK ||
        pd_view_top(&view) == INFINITY) {
        return NAN;
    }
    if (!pd_band_open(&band, &view, 1)) {
        return -INFINITY;
    }
    band.temperature = temperature;
    return band.top / temperature + pd_log_total_blas(&band);
}

pd_outcome pd_head_job(const void *request, const pd_batch *batch, size_t row, pd_scratch *scratch)
{
    (void)batch;
    const pd_head_request *want = request;
    const size_t span = row;
    const size_t width = want->weight->logits.vocab;
    const size_t end = pd_min_size((span + 1) * PD_HEAD_SPAN, want->weight->rows);
    const size_t held = PD_HEAD_TOKENS * (PD_HEAD_ROWS + (is_contiguous(want->weight) ? 0 : width));
    char *spare =
        pd_scratch_spare(scratch, (held + pd_most_product_scratch(width)) * sizeof(float) + 64);
    if (!spare) {
        return pd_outcome_of(PD_NO_MEMORY);
    }
    float *products = (float *)(spare + -(uintptr_t)spare % 64);
    double *sums = want->sums + span * want->rows;
    for (size_t first = span * PD_HEAD_SPAN; first < end; first += PD_HEAD_TOKENS) {
        const size_t count = pd_min_size(end - first, PD_HEAD_TOKENS);
        float *buffer = products + PD_HEAD_TOKENS * PD_HEAD_ROWS;
        pd_product tile = {.linear = tile_of(want->weight, first, count, scratch, buffer),
                           .out = (char *)products,
                           .dtype = PD_FLOAT32};
        for (size_t at = 0; at < want->rows; at++) {
            if (at % PD_HEAD_ROWS == 0) {
                tile.x = (const char *)(want->hidden + at * width);
                tile.rows = pd_min_size(want->rows - at, PD_HEAD_ROWS);
                pd_plan_product(&tile, 1);
                tile.work.run(&tile.work, scratch->kernels, products + held);
            }
            float *logits = products + at % PD_HEAD_ROWS * count;
            for (size_t i = 0; want->bias && i < count; i++) {
                logits[i] += want->bias[first + i];
            }
            if ((size_t)want->tokens[at] - first < count) {
                want->chosen[at] = logits[(size_t)want->tokens[at] - first] / want->temperature;
            }
            const double sum = log_sum_exp(scratch, logits, count, want->temperature);
            sums[at] = first == span * PD_HEAD_SPAN ? sum : add_logs(sums[at], sum);
        }
    }
    return PD_SUCCESS;
}

void pd_head_finish(const pd_head_request *request, size_t spans)
{
    for (size_t row = 0; row < request->rows; row++) {
        double total = -INFINITY;
        for (size_t span = 0; span < spans; span++) {
            total = add_logs(total, request->sums[span * request->rows + row]);
        }
        request->chosen[row] -= total;
    }
}
