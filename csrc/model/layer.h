/* A transformer's stack of layers, on a row of tokens from many sequences.
 *
 * A stack is a list of sublayers: self-attention, cross-attention or feed-forward. Each reads a
 * norm of the residual stream, and adds its result to the stream. The stream is in float32, and
 * what a product reads or writes is in the stack's dtype. A token's result depends on its own
 * sequence alone, and not on the other tokens or the threads. */
#ifndef PD_LAYER_H
#define PD_LAYER_H

#include "model/attention.h"
#include "model/pointwise.h"
#include "model/product.h"

#define PD_MOST_INPUT_PROJECTIONS 3

typedef enum {
    PD_SELF_ATTENTION,
    PD_CROSS_ATTENTION,
    PD_FEED_FORWARD
} pd_sublayer_kind;

typedef struct {
    pd_sublayer_kind kind;
    pd_norm_weights norm; /* of its input */
    /* Self-attention has one projection each for queries, keys and values, or one for all three.
     * Cross-attention has one for queries. A feed-forward sublayer has one that is activated, and
     * if it is gated, a second by which that is multiplied. */
    pd_linear inputs[PD_MOST_INPUT_PROJECTIONS];
    size_t input_count;
    pd_linear output;

    pd_activation_function activation;

    size_t head_size, pool_heads;
    size_t window; /* as in `pd_attention` */
    float scale;
    pd_norm_weights query_norm, key_norm; /* of each head, in self-attention */
} pd_sublayer;

typedef struct {
    const pd_sublayer *sublayers;
    size_t count; /* the last is a feed-forward one */
    pd_norm_weights final_norm;
    /* Whether each norm replaces the stream, as in BART. A layer's own norms then belong to the
     * sublayers that follow them. */
    bool is_post_norm;
    pd_dtype dtype;
    size_t width;
} pd_stack;

/* The keys that each token sees, as in `pd_attention`: positions up to `last_seen[t]`, of which p
 * lies in the slot `slots[starts[t] + p]`. */
typedef struct {
    const int32_t *slots, *starts, *last_seen;
    size_t slot_count;
} pd_context;

/* The KV cache of one sublayer. */
typedef struct {
    pd_heads keys, values;
    size_t capacity; /* in slots */
    /* In self-attention: NULL, or a table that it takes in place of the context's `slots`. */
    const int32_t *slots;
} pd_pools;

/* One call of a stack. Self-attention writes each token's keys and values to the slot of its
 * position. Cross-attention only reads its pools. */
typedef struct {
    const char *x; /* [tokens, width] */
    size_t tokens; /* not 0 */
    const int32_t *positions;
    pd_context context, cross_context;
    const pd_pools *pools; /* for each sublayer; that of a feed-forward one is not read */

    /* In self-attention: NULL, or a row of `rope_size` for each token. */
    const float *cos, *sin;
    size_t rope_size;
    /* In self-attention: NULL, or the values of a `pd_position_bias` for so many heads. */
    const float *bias;
    size_t bias_heads, bias_reach;

    const int32_t *wanted; /* the tokens whose result is needed, in rising order */
    size_t wanted_count;
    char *out; /* [wanted_count, width] */

    char *workspace; /* of `pd_workspace_bytes`, aligned to 64 */
} pd_pass;

/* Who runs the jobs of a pass, one after another. */
typedef struct pd_team {
    /* How many threads the next job should be planned for. */
    size_t (*size)(struct pd_team *team);
    /* False ends the pass. */
    bool (*run)(struct pd_team *team, pd_work *work);
} pd_team;

/* Whether the sizes of a stack's parts agree, and whether all that a pass refers to exists. The
 * functions after these count on both. */
bool pd_stack_fits(const pd_stack *stack);
bool pd_pass_fits(const pd_stack *stack, const pd_pass *pass);

size_t pd_workspace_bytes(const pd_stack *stack, size_t tokens);
/* False if the team has ended the pass, which leaves the tokens' slots undefined. */
bool pd_run_stack(const pd_stack *stack, const pd_pass *pass, pd_team *team);

#endif
