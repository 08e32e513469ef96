#include "model/experts.h"

#include <string.h>

#include "model/patch.h"
#include "model/product.h"

static size_t visit_count(const pd_experts *job)
{
    return job->tokens * job->top_k;
}

bool pd_experts_fit(const pd_experts *job)
{
    for (size_t i = 0; i < visit_count(job); i++) {
        if ((uint64_t)job->choices[i] >= job->count) {
            return false;
        }
    }
    return true;
}

static size_t block_rows(const pd_experts *job)
{
    return pd_rows_that_fit(pd_max_size(job->width, job->inner_width));
}

static size_t most_blocks(const pd_experts *job)
{
    return job->count + visit_count(job) / block_rows(job);
}

static size_t inner_bytes(const pd_experts *job)
{
    return job->inner_width * pd_dtype_size(job->dtype);
}

size_t pd_experts_room(const pd_experts *job)
{
    return job->count * sizeof(size_t) + most_blocks(job) * sizeof(pd_visits) +
           visit_count(job) * (sizeof(pd_visit) + inner_bytes(job));
}

/* Cuts an expert's visits into blocks that are as even as they can be. */
static void add_blocks(pd_experts *job, size_t expert, size_t first, size_t rows)
{
    const size_t parts = pd_parts(rows, block_rows(job));
    for (size_t part = 0; part < parts; part++) {
        const size_t start = part * rows / parts;
        const size_t end = (part + 1) * rows / parts;
        job->blocks[job->block_count++] = (pd_visits){expert, first + start, end - start};
    }
}

void pd_group_by_expert(pd_experts *job, void *room, const pd_kernels *kernels)
{
    size_t *places = room; /* each expert's number of visits, and then the place of its next */
    job->blocks = (pd_visits *)(places + job->count);
    job->visits = (pd_visit *)(job->blocks + most_blocks(job));
    job->inner = (char *)(job->visits + visit_count(job));
    job->block_count = 0;

    memset(places, 0, job->count * sizeof *places);
    for (size_t i = 0; i < visit_count(job); i++) {
        places[job->choices[i]]++;
    }
    for (size_t expert = 0, first = 0; expert < job->count; expert++) {
        const size_t rows = places[expert];
        add_blocks(job, expert, first, rows);
        places[expert] = first;
        first += rows;
    }
    for (size_t line = 0; line < visit_count(job); line += PD_LINE) {
        const size_t count = pd_min_size(PD_LINE, visit_count(job) - line);
        float shares[PD_LINE];
        kernels->widen(job->shares + line * pd_dtype_size(job->share_dtype), job->share_dtype,
                       count, shares);
        for (size_t i = line; i < line + count; i++) {
            job->visits[places[job->choices[i]]++] = (pd_visit){i / job->top_k, shares[i - line]};
        }
    }
}

/* The product of `x` with the stacked weights, as if they were those of one layer. */
static pd_product stacked(const pd_experts *job, const char *x, const char *weight, size_t depth,
                          size_t outputs)
{
    const pd_linear linear = {.weight = weight,
                              .dtype = job->dtype,
                              .layout = PD_BY_OUTPUT,
                              .depth = depth,
                              .outputs = job->count * outputs};
    return (pd_product){.linear = linear, .x = x, .dtype = job->dtype};
}

/* Rounds up to a slab of values in place. */
static void round_to(pd_dtype dtype, const pd_kernels *kernels, float *values, size_t count)
{
    uint16_t halves[PD_SLAB];
    if (dtype != PD_FLOAT32) {
        pd_round_through(halves, dtype, kernels, values, count);
    }
}

/* Leaves `count` outputs in `packed.out`, rounded. Those from `next` on will follow. */
static void compute_slab(const pd_product *product, const pd_kernels *kernels, pd_dots packed,
                         size_t first, size_t count, size_t next)
{
    const pd_patch slab = {.rows = packed.rows, .first = first, .count = count};
    pd_start_sums(product, kernels, slab, packed.out, PD_SUMS_STRIDE);
    pd_add_slab(&product->linear, kernels, packed, first, count, next);
    for (size_t r = 0; r < packed.rows; r++) {
        round_to(product->dtype, kernels, packed.out + r * PD_SUMS_STRIDE, count);
    }
}

/* Reading a weight takes about as long as eight multiplications. */
static size_t cost_of_a_product(const pd_experts *job)
{
    return (visit_count(job) + 8 * job->block_count) * job->width * job->inner_width;
}

/* A task of the inputs' job is a span of one block's inner values. */
typedef struct {
    const pd_visits *block;
    size_t first, end;
} input_task;

static input_task input_task_of(const pd_experts *job, size_t task)
{
    const size_t spans = pd_parts(job->inner_width, job->span);
    const size_t first = task % spans * job->span;
    return (input_task){job->blocks + task / spans, first,
                        pd_min_size(first + job->span, job->inner_width)};
}

/* The row of the stacked weights that gives the gate of a task's first value. */
static size_t first_gate(const pd_experts *job, input_task task)
{
    return task.block->expert * 2 * job->inner_width + task.first;
}

static void gather_tokens(const pd_experts *job, const pd_visits *block, char *rows)
{
    const size_t bytes = job->width * pd_dtype_size(job->dtype);
    for (size_t r = 0; r < block->rows; r++) {
        memcpy(rows + r * bytes, job->x + job->visits[block->first + r].token * bytes, bytes);
    }
}

/* Writes the inner values of a task that is one slab at most. `gates` has room for its sums. */
static void compute_inner(const pd_experts *job, const pd_product *product,
                          const pd_kernels *kernels, pd_dots packed, input_task slab, size_t next,
                          float *restrict gates)
{
    const size_t count = slab.end - slab.first;
    const size_t first_up = first_gate(job, slab) + job->inner_width;
    compute_slab(product, kernels, packed, first_gate(job, slab), count, first_up);
    for (size_t r = 0; r < packed.rows; r++) {
        kernels->widen(packed.out + r * PD_SUMS_STRIDE, PD_FLOAT32, count, gates + r * PD_SLAB);
    }
    compute_slab(product, kernels, packed, first_up, count, next);
    for (size_t r = 0; r < packed.rows; r++, gates += PD_SLAB) {
        const float *ups = packed.out + r * PD_SUMS_STRIDE;
        pd_apply_function(job->function, kernels, gates, count);
        round_to(job->dtype, kernels, gates, count);
        for (size_t i = 0; i < count; i++) {
            gates[i] *= ups[i];
        }
        char *inner = job->inner + (slab.block->first + r) * inner_bytes(job);
        kernels->narrow(gates, count, job->dtype, inner + slab.first * pd_dtype_size(job->dtype));
    }
}

/* Scratch holds a slab of gates and a block's tokens, and then the scratch of their product. */
static size_t floats_before_input_product(const pd_experts *job)
{
    return block_rows(job) * (PD_SLAB + pd_whole_lines(job->width));
}

static void compute_inputs(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_experts *job = (const pd_experts *)work;
    char *tokens = (char *)(scratch + block_rows(job) * PD_SLAB);
    const pd_product product = stacked(job, tokens, job->gate_up, job->width, 2 * job->inner_width);
    const pd_visits *packed_block = NULL;
    pd_dots packed = {.packed = NULL};
    size_t number;
    bool has_task = pd_next_task(work, &number);
    while (has_task) {
        const input_task task = input_task_of(job, number);
        if (!packed_block || task.block != packed_block) {
            packed_block = task.block;
            gather_tokens(job, task.block, tokens);
            packed = pd_pack_rows(&product, kernels, 0, task.block->rows,
                                  scratch + floats_before_input_product(job));
        }
        for (input_task slab = task; slab.first < task.end; slab.first += PD_SLAB) {
            slab.end = pd_min_size(slab.first + PD_SLAB, task.end);
            size_t next = first_gate(job, slab) + PD_SLAB;
            if (slab.end == task.end) { /* take the next task now, to fetch its weights in time */
                has_task = pd_next_task(work, &number);
                next = first_gate(job, has_task ? input_task_of(job, number) : slab);
            }
            compute_inner(job, &product, kernels, packed, slab, next, scratch);
        }
    }
}

void pd_plan_expert_inputs(pd_experts *job, size_t threads)
{
    const size_t spans = pd_parts(threads * PD_TASKS_PER_THREAD, job->block_count);
    job->span = pd_whole_lines(pd_parts(job->inner_width, spans));
    job->work = (pd_work){.run = compute_inputs,
                          .scratch_floats = floats_before_input_product(job) +
                                            pd_most_product_scratch(job->width),
                          .cost = 2 * cost_of_a_product(job),
                          .tasks = job->block_count * pd_parts(job->inner_width, job->span),
                          .has_equal_tasks = job->block_count == visit_count(job)};
}

/* Adds a share of an expert's outputs to a token's. */
static void add_share(const pd_experts *job, const pd_kernels *kernels, float share,
                      float *restrict outputs, size_t count, float *restrict totals)
{
    for (size_t i = 0; i < count; i++) {
        outputs[i] *= share;
    }
    if (job->share_dtype == job->dtype) {
        round_to(job->dtype, kernels, outputs, count);
    }
    for (size_t i = 0; i < count; i++) {
        totals[i] += outputs[i];
    }
}

/* A task is a span of all tokens' outputs, which passes through the experts in their order. */
static void compute_outputs(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_experts *job = (const pd_experts *)work;
    const pd_product product = stacked(job, job->inner, job->down, job->inner_width, job->width);
    float *totals = scratch + pd_most_product_scratch(job->inner_width);
    for (size_t task; pd_next_task(work, &task);) {
        const size_t first = task * job->span;
        const size_t count = pd_min_size(job->span, job->width - first);
        memset(totals, 0, job->tokens * job->span * sizeof *totals);
        for (size_t b = 0; b < job->block_count; b++) {
            const pd_visits block = job->blocks[b];
            const size_t next_expert = job->blocks[pd_min_size(b + 1, job->block_count - 1)].expert;
            const pd_dots packed =
                pd_pack_rows(&product, kernels, block.first, block.rows, scratch);
            compute_slab(&product, kernels, packed, block.expert * job->width + first, count,
                         next_expert * job->width + first);
            for (size_t r = 0; r < block.rows; r++) {
                const pd_visit visit = job->visits[block.first + r];
                add_share(job, kernels, visit.share, packed.out + r * PD_SUMS_STRIDE, count,
                          totals + visit.token * job->span);
            }
        }
        for (size_t token = 0; token < job->tokens; token++) {
            kernels->narrow(totals + token * job->span, count, job->dtype,
                            job->out + (token * job->width + first) * pd_dtype_size(job->dtype));
        }
    }
}

void pd_plan_expert_outputs(pd_experts *job, size_t threads)
{
    const size_t even_span = pd_parts(job->width, threads * PD_TASKS_PER_THREAD);
    job->span = pd_min_size(pd_whole_lines(even_span), PD_SLAB);
    job->work = (pd_work){.run = compute_outputs,
                          .scratch_floats =
                              pd_most_product_scratch(job->inner_width) + job->tokens * job->span,
                          .cost = cost_of_a_product(job),
                          .tasks = pd_parts(job->width, job->span),
                          .has_equal_tasks = true};
}
