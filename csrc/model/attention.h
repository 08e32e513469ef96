/* Attention for a row of tokens from many sequences, over one pool of keys and values.
 *
 * A token's keys are cut at fixed positions into chunks, which enter its softmax in order. So its
 * result depends on its own sequence alone, though tokens that share slots read them together. */
#ifndef PD_ATTENTION_H
#define PD_ATTENTION_H

#include "model/work.h"

/* A vector for each head and each token or slot. The strides are in bytes. */
typedef struct {
    char *data;
    ptrdiff_t head_stride, stride;
} pd_heads;

static inline char *pd_vector_of(pd_heads heads, size_t head, size_t index)
{
    return heads.data + (ptrdiff_t)head * heads.head_stride + (ptrdiff_t)index * heads.stride;
}

/* T5's relative position bias. A head has 2 * reach + 1 values, and token t's score for position p
 * gains the one at reach + p - origins[t]. Those at the ends also serve greater distances. */
typedef struct {
    const float *values; /* NULL for no bias */
    size_t reach;
    const int32_t *origins;
} pd_position_bias;

/* Token t sees a sequence up to `positions[t]`, which in causal attention is where it stands.
 * Position p of that sequence lies in the slot `slots[starts[t] + p]` of the pool. */
typedef struct {
    pd_work work;
    pd_heads queries;
    pd_heads keys, values; /* for the tokens' positions; with NULL data, the pool has them */
    pd_heads key_pool, value_pool, out;
    pd_dtype dtype;
    size_t tokens, heads, pool_heads, key_size, value_size; /* none is 0 */
    const int32_t *slots, *starts, *positions;
    size_t slot_count, capacity;
    size_t window; /* how many positions a token sees, its own included; not 0 */
    float scale;
    float cap;          /* as for the kernel `soften` */
    const float *sinks; /* for each head, one more score that has no value; or NULL */
    pd_position_bias bias;

    size_t *cuts; /* the caller gives room for tokens * heads / pool_heads + 1 */
} pd_attention;

/* Whether all that the tokens refer to exists. The functions below count on it. */
bool pd_attention_fits(const pd_attention *job);
/* Writes any new keys and values into the pool, and plans the rest. */
void pd_plan_attention(pd_attention *job, size_t threads);

#endif
