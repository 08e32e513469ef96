#include "model/layer.h"

#include <string.h>

static size_t heads_of(const pd_sublayer *sublayer)
{
    return sublayer->output.depth / sublayer->head_size;
}

static bool attention_fits(const pd_sublayer *sublayer)
{
    if (!sublayer->head_size || !sublayer->pool_heads || !sublayer->window ||
        sublayer->output.depth % sublayer->head_size || heads_of(sublayer) % sublayer->pool_heads) {
        return false;
    }
    const pd_linear *inputs = sublayer->inputs;
    const size_t queries = sublayer->output.depth;
    const size_t keys = sublayer->pool_heads * sublayer->head_size;
    if (sublayer->kind == PD_CROSS_ATTENTION) {
        return sublayer->input_count == 1 && inputs[0].outputs == queries;
    }
    if (sublayer->input_count == 1) {
        return inputs[0].outputs == queries + 2 * keys;
    }
    return sublayer->input_count == 3 && inputs[0].outputs == queries &&
           inputs[1].outputs == keys && inputs[2].outputs == keys;
}

static bool sublayer_fits(const pd_sublayer *sublayer, size_t width)
{
    const size_t count = sublayer->input_count;
    if (count < 1 || count > PD_MOST_INPUT_PROJECTIONS || sublayer->output.outputs != width) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        if (sublayer->inputs[i].depth != width) {
            return false;
        }
    }
    if (sublayer->kind != PD_FEED_FORWARD) {
        return attention_fits(sublayer);
    }
    return count <= 2 && sublayer->inputs[0].outputs == sublayer->output.depth &&
           sublayer->inputs[count - 1].outputs == sublayer->output.depth;
}

bool pd_stack_fits(const pd_stack *stack)
{
    for (size_t i = 0; i < stack->count; i++) {
        if (!sublayer_fits(&stack->sublayers[i], stack->width)) {
            return false;
        }
    }
    return stack->count > 0 && stack->sublayers[stack->count - 1].kind == PD_FEED_FORWARD;
}

/* Whether all that the tokens see lies in pools of this capacity. */
static bool context_fits(pd_context context, size_t tokens, size_t capacity)
{
    return context.slots && pd_attention_fits(&(pd_attention){.tokens = tokens,
                                                              .heads = 1,
                                                              .pool_heads = 1,
                                                              .slots = context.slots,
                                                              .starts = context.starts,
                                                              .positions = context.last_seen,
                                                              .slot_count = context.slot_count,
                                                              .capacity = capacity});
}

static pd_context context_of(const pd_pass *pass, const pd_sublayer *sublayer,
                             const pd_pools *pools)
{
    if (sublayer->kind == PD_CROSS_ATTENTION) {
        return pass->cross_context;
    }
    pd_context context = pass->context;
    context.slots = pools->slots ? pools->slots : context.slots;
    return context;
}

/* Whether each sublayer's context lies in its pools. A table is read once for all that share it. */
static bool contexts_fit(const pd_stack *stack, const pd_pass *pass)
{
    for (size_t i = 0; i < stack->count; i++) {
        const pd_sublayer_kind kind = stack->sublayers[i].kind;
        const pd_pools *pools = &pass->pools[i];
        bool is_checked = kind == PD_FEED_FORWARD;
        for (size_t j = 0; j < i && !is_checked; j++) {
            is_checked = stack->sublayers[j].kind == kind && pass->pools[j].slots == pools->slots &&
                         pass->pools[j].capacity <= pools->capacity;
        }
        if (!is_checked && !context_fits(context_of(pass, &stack->sublayers[i], pools),
                                         pass->tokens, pools->capacity)) {
            return false;
        }
    }
    return true;
}

static bool position_encoding_fits(const pd_sublayer *sublayer, const pd_pass *pass)
{
    return (!pass->cos || (pass->rope_size == sublayer->head_size && pass->rope_size % 2 == 0)) &&
           (!pass->bias || pass->bias_heads == heads_of(sublayer));
}

bool pd_pass_fits(const pd_stack *stack, const pd_pass *pass)
{
    bool fits = true;
    for (size_t i = 0; i < stack->count; i++) {
        if (stack->sublayers[i].kind == PD_SELF_ATTENTION) {
            fits &= position_encoding_fits(&stack->sublayers[i], pass);
        }
    }
    for (size_t t = 0; t < pass->tokens; t++) {
        fits &= pass->positions[t] >= 0 && pass->positions[t] <= pass->context.last_seen[t];
    }
    for (size_t i = 0; i < pass->wanted_count; i++) {
        const int32_t previous = i ? pass->wanted[i - 1] : -1;
        fits &= pass->wanted[i] > previous && (size_t)pass->wanted[i] < pass->tokens;
    }
    return fits && contexts_fit(stack, pass);
}

/* Where the parts of a workspace begin, in bytes. The residual stream comes first. */
typedef struct {
    size_t normed, update, token_slots, cuts, inner, end;
} workspace_layout;

static size_t aligned(size_t bytes)
{
    return pd_parts(bytes, 64) * 64;
}

static size_t array_bytes(const pd_stack *stack, size_t rows, size_t width)
{
    return aligned(rows * width * pd_dtype_size(stack->dtype));
}

static workspace_layout layout_of(const pd_stack *stack, size_t tokens)
{
    size_t inner_bytes = 0;
    size_t largest_group = 0;
    for (size_t i = 0; i < stack->count; i++) {
        const pd_sublayer *sublayer = &stack->sublayers[i];
        size_t bytes = 0;
        for (size_t j = 0; j < sublayer->input_count; j++) {
            bytes += array_bytes(stack, tokens, sublayer->inputs[j].outputs);
        }
        if (sublayer->kind != PD_FEED_FORWARD) {
            bytes += array_bytes(stack, tokens, sublayer->output.depth);
            largest_group = pd_max_size(largest_group, heads_of(sublayer) / sublayer->pool_heads);
        }
        inner_bytes = pd_max_size(inner_bytes, bytes);
    }
    workspace_layout layout;
    layout.normed = tokens * pd_whole_lines(stack->width) * sizeof(float);
    layout.update = layout.normed + array_bytes(stack, tokens, stack->width);
    layout.token_slots = layout.update + array_bytes(stack, tokens, stack->width);
    layout.cuts = layout.token_slots + aligned(tokens * sizeof(int32_t));
    layout.inner = layout.cuts + aligned((tokens * largest_group + 1) * sizeof(size_t));
    layout.end = layout.inner + inner_bytes;
    return layout;
}

size_t pd_workspace_bytes(const pd_stack *stack, size_t tokens)
{
    return layout_of(stack, tokens).end;
}

/* A pass that is under way. */
typedef struct {
    const pd_stack *stack;
    const pd_pass *pass;
    pd_team *team;
    size_t rows; /* all tokens, and at the end the wanted ones */
    float *residual;
    char *normed, *update; /* a sublayer's input and its result */
    char *inner;           /* the results of its input projections, and then that of attention */
    int32_t *token_slots;
    size_t *cuts;
} pass_state;

/* Products of one input, as one job. A thread that finds no task in one goes on to the next. */
typedef struct {
    pd_work work;
    pd_product products[PD_MOST_INPUT_PROJECTIONS];
    size_t count;
} product_group;

static void multiply_group(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    product_group *group = (product_group *)work;
    for (size_t i = 0; i < group->count; i++) {
        pd_work *member = &group->products[i].work;
        member->run(member, kernels, scratch);
    }
    atomic_store_explicit(&work->next, work->tasks, memory_order_relaxed);
}

/* Applies each of these linear layers to `x`. */
static bool project(const pass_state *state, const char *x, const pd_linear *linears,
                    char *const *results, size_t count)
{
    const size_t threads = state->team->size(state->team);
    product_group group = {.work = {.run = multiply_group, .has_equal_tasks = true},
                           .count = count};
    for (size_t i = 0; i < count; i++) {
        pd_product *product = &group.products[i];
        *product = (pd_product){.linear = linears[i],
                                .x = x,
                                .out = results[i],
                                .dtype = state->stack->dtype,
                                .rows = state->rows};
        pd_plan_product(product, threads);
        group.work.scratch_floats =
            pd_max_size(group.work.scratch_floats, product->work.scratch_floats);
        group.work.cost += product->work.cost;
        group.work.tasks += product->work.tasks;
        group.work.has_equal_tasks &= product->work.has_equal_tasks;
    }
    return state->team->run(state->team, &group.work);
}

/* The heads in rows of `width` values, from the value `first` on. */
static pd_heads heads_in(const pass_state *state, const pd_sublayer *sublayer, char *rows,
                         size_t width, size_t first)
{
    const size_t size = pd_dtype_size(state->stack->dtype);
    return (pd_heads){rows + first * size, (ptrdiff_t)(sublayer->head_size * size),
                      (ptrdiff_t)(width * size)};
}

static bool prepare_heads(const pass_state *state, const pd_sublayer *sublayer,
                          const pd_pools *pools, char *const *projected)
{
    const pd_context context = context_of(state->pass, sublayer, pools);
    for (size_t t = 0; t < state->rows; t++) {
        const size_t place = (size_t)context.starts[t] + (size_t)state->pass->positions[t];
        state->token_slots[t] = context.slots[place];
    }
    const size_t width = sublayer->inputs[0].outputs;
    const size_t query_width = sublayer->output.depth;
    const size_t key_width = sublayer->pool_heads * sublayer->head_size;
    pd_head_preparation job = {.queries = heads_in(state, sublayer, projected[0], width, 0),
                               .key_pool = pools->keys,
                               .value_pool = pools->values,
                               .dtype = state->stack->dtype,
                               .tokens = state->rows,
                               .heads = heads_of(sublayer),
                               .pool_heads = sublayer->pool_heads,
                               .size = sublayer->head_size,
                               .token_slots = state->token_slots,
                               .query_norm = sublayer->query_norm,
                               .key_norm = sublayer->key_norm,
                               .cos = state->pass->cos,
                               .sin = state->pass->sin};
    if (sublayer->input_count == 1) {
        job.keys = heads_in(state, sublayer, projected[0], width, query_width);
        job.values = heads_in(state, sublayer, projected[0], width, query_width + key_width);
    } else {
        job.keys = heads_in(state, sublayer, projected[1], key_width, 0);
        job.values = heads_in(state, sublayer, projected[2], key_width, 0);
    }
    pd_plan_head_preparation(&job);
    return state->team->run(state->team, &job.work);
}

static bool attend(const pass_state *state, const pd_sublayer *sublayer, const pd_pools *pools,
                   char *queries, char *attended)
{
    const pd_pass *pass = state->pass;
    const bool is_cross = sublayer->kind == PD_CROSS_ATTENTION;
    const pd_context context = context_of(pass, sublayer, pools);
    pd_attention job = {.queries =
                            heads_in(state, sublayer, queries, sublayer->inputs[0].outputs, 0),
                        .key_pool = pools->keys,
                        .value_pool = pools->values,
                        .out = heads_in(state, sublayer, attended, sublayer->output.depth, 0),
                        .dtype = state->stack->dtype,
                        .tokens = state->rows,
                        .heads = heads_of(sublayer),
                        .pool_heads = sublayer->pool_heads,
                        .key_size = sublayer->head_size,
                        .value_size = sublayer->head_size,
                        .slots = context.slots,
                        .starts = context.starts,
                        .positions = context.last_seen,
                        .slot_count = context.slot_count,
                        .capacity = pools->capacity,
                        .window = sublayer->window,
                        .scale = sublayer->scale,
                        .bias = {is_cross ? NULL : pass->bias, pass->bias_reach, pass->positions},
                        .cuts = state->cuts};
    pd_plan_attention(&job, state->team->size(state->team));
    return state->team->run(state->team, &job.work);
}

/* Works in place, on the first projection. */
static bool activate(const pass_state *state, const pd_sublayer *sublayer, char *const *projected)
{
    pd_activation job = {.x = projected[0],
                         .factors = sublayer->input_count == 2 ? projected[1] : NULL,
                         .out = projected[0],
                         .dtype = state->stack->dtype,
                         .count = state->rows * sublayer->output.depth,
                         .function = sublayer->activation};
    pd_plan_activation(&job);
    return state->team->run(state->team, &job.work);
}

/* From `normed` to `update`. */
static bool run_sublayer(const pass_state *state, const pd_sublayer *sublayer,
                         const pd_pools *pools)
{
    char *projected[PD_MOST_INPUT_PROJECTIONS] = {state->inner};
    char *unused = state->inner;
    for (size_t i = 0; i < sublayer->input_count; i++) {
        projected[i] = unused;
        unused += array_bytes(state->stack, state->rows, sublayer->inputs[i].outputs);
    }
    if (!project(state, state->normed, sublayer->inputs, projected, sublayer->input_count)) {
        return false;
    }
    if (sublayer->kind == PD_FEED_FORWARD) {
        return activate(state, sublayer, projected) &&
               project(state, projected[0], &sublayer->output, &state->update, 1);
    }
    if (sublayer->kind == PD_SELF_ATTENTION && !prepare_heads(state, sublayer, pools, projected)) {
        return false;
    }
    char *attended = unused;
    return attend(state, sublayer, pools, projected[0], attended) &&
           project(state, attended, &sublayer->output, &state->update, 1);
}

/* Makes the input of a sublayer, or past the last one, the result of the stack. */
static bool add_and_normalize(const pass_state *state, size_t index)
{
    const pd_stack *stack = state->stack;
    const bool is_final = index == stack->count;
    pd_residual_norm job = {.residual = state->residual,
                            .update = index == 0 ? state->pass->x : state->update,
                            .out = is_final ? state->pass->out : state->normed,
                            .dtype = stack->dtype,
                            .rows = state->rows,
                            .width = stack->width,
                            .norm = is_final ? stack->final_norm : stack->sublayers[index].norm,
                            .starts = index == 0,
                            .keeps_norm = stack->is_post_norm};
    pd_plan_residual_norm(&job);
    return state->team->run(state->team, &job.work);
}

static void keep_wanted_rows(pass_state *state)
{
    const size_t residual_stride = pd_whole_lines(state->stack->width);
    const size_t row_bytes = state->stack->width * pd_dtype_size(state->stack->dtype);
    state->rows = state->pass->wanted_count;
    for (size_t row = 0; row < state->rows; row++) {
        const size_t token = (size_t)state->pass->wanted[row];
        if (token != row) {
            memcpy(state->residual + row * residual_stride,
                   state->residual + token * residual_stride, residual_stride * sizeof(float));
            memcpy(state->normed + row * row_bytes, state->normed + token * row_bytes, row_bytes);
        }
    }
}

bool pd_run_stack(const pd_stack *stack, const pd_pass *pass, pd_team *team)
{
    const workspace_layout layout = layout_of(stack, pass->tokens);
    pass_state state = {.stack = stack,
                        .pass = pass,
                        .team = team,
                        .rows = pass->tokens,
                        .residual = (float *)pass->workspace,
                        .normed = pass->workspace + layout.normed,
                        .update = pass->workspace + layout.update,
                        .inner = pass->workspace + layout.inner,
                        .token_slots = (int32_t *)(pass->workspace + layout.token_slots),
                        .cuts = (size_t *)(pass->workspace + layout.cuts)};
    for (size_t i = 0; i < stack->count; i++) {
        if (!add_and_normalize(&state, i)) {
            return false;
        }
        /* The last sublayer is a feed-forward one, so no other token depends on its results. */
        if (i + 1 == stack->count) {
            keep_wanted_rows(&state);
        }
        if (state.rows && !run_sublayer(&state, &stack->sublayers[i], &pass->pools[i])) {
            return false;
        }
    }
    return !state.rows || add_and_normalize(&state, stack->count);
}
