/* Draws tokens for hidden states, through the bounds that a sketch gives on their logits. */
#ifndef PD_SKETCHED_H
#define PD_SKETCHED_H

#include "batch/batch.h"
#include "decode/row.h"
#include "model/sketch.h"

/* The rows whose bounds are held at once. With so many, reading the sketch costs little. */
#define PD_SKETCHED_ROWS ((size_t)16)

typedef struct {
    pd_sketch sketch;              /* whose layer has the hidden states as its x */
    const float *typical, *centre; /* a typical state, and its logits */
    const pd_batch *batch;         /* which gives the masks */
    pd_row *rows;
    int64_t *tokens;
    int threads;
    atomic_size_t computed; /* how many logits were asked for */
} pd_sketched;

/* How many logits, computed one by one, take as long as the whole product of so many rows. */
static inline size_t pd_whole_cost(size_t vocab, size_t rows)
{
    return vocab * (rows + 8) / 40 + PD_BLOCK * (rows + 1);
}

/* The share of that product's time which the bounds take. The portable kernels gain nothing. */
static inline double pd_bounds_cost(const pd_kernels *kernels, size_t rows)
{
    return kernels == &pd_kernels_portable ? 3 : ((double)rows + 1.5) / (1.25 * (double)rows + 10);
}

/* Writes the tokens of up to PD_SKETCHED_ROWS rows. False if one needs all its logits, or more
 * than would be quicker, or if memory ran out. */
bool pd_draw_sketched(pd_sketched *request, const size_t *rows, size_t count);

#endif
