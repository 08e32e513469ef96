/* A mixture of experts, each of which is a gated MLP, on their stacked weights where they lie.
 *
 * A token's output is the sum of share * down(function(gate(x)) * up(x)) over the experts that it
 * has chosen, from the lowest to the highest. The products have the bits of model/product.h. As in
 * transformers, each step is rounded to the dtype, but a product with a float32 share is not. The
 * sum is in float32 until its end.
 *
 * Group the tokens, then plan and run the inputs' job, and then plan and run the outputs'. */
#ifndef PD_EXPERTS_H
#define PD_EXPERTS_H

#include "model/pointwise.h"

/* One choice of one token. */
typedef struct {
    size_t token;
    float share;
} pd_visit;

/* Visits to one expert that follow each other, and are few enough to be packed at once. */
typedef struct {
    size_t expert, first, rows;
} pd_visits;

/* The arrays are contiguous, and no size is 0. */
typedef struct {
    pd_work work;
    const char *gate_up; /* [count][2 * inner_width][width], with an expert's gate before its up */
    const char *down;    /* [count][width][inner_width] */
    size_t count, width, inner_width;
    pd_activation_function function;

    const char *x;          /* [tokens][width] */
    const int64_t *choices; /* [tokens][top_k] */
    const char *shares;     /* [tokens][top_k] */
    char *out;              /* [tokens][width] */
    size_t tokens, top_k;
    pd_dtype dtype, share_dtype;

    pd_visit *visits; /* by expert */
    pd_visits *blocks;
    size_t block_count;
    char *inner; /* for each visit, the input of `down` */
    size_t span; /* a task's outputs */
} pd_experts;

/* Whether each choice is one of the experts. */
bool pd_experts_fit(const pd_experts *job);

/* The bytes that the jobs need besides their scratch. */
size_t pd_experts_room(const pd_experts *job);
/* `room` is aligned as malloc's is, and must last until both jobs have run. */
void pd_group_by_expert(pd_experts *job, void *room, const pd_kernels *kernels);

void pd_plan_expert_inputs(pd_experts *job, size_t threads);
void pd_plan_expert_outputs(pd_experts *job, size_t threads);

#endif
