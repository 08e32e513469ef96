#include "model/recurrence.h"

#include <math.h>
#include <string.h>

#include "kernels/float_mode.h"

/* A strip of the state stays in the L1 cache for so many tokens. */
#define CHUNK ((size_t)32)
#define NORM_EPSILON 1e-6F
/* Above this, softplus(x) rounds to x. */
#define SOFTPLUS_IS_LINEAR 20

/* One task: some columns of a head's states, which no other column affects. */
typedef struct {
    const pd_recurrence *job;
    const pd_kernels *kernels;
    size_t head, first_column, columns;
    /* Of a chunk's tokens. The rows are in whole lines, and `task_columns` long. */
    float *queries, *keys, *values, *sums;
    float decays[CHUNK], gains[CHUNK];
    float *room; /* for a strip */
} head_part;

/* The values have zeros up to a whole line. */
static float inverse_length(const float *values, size_t count)
{
    float sums[PD_LINE] = {0};
    for (size_t line = 0; line < count; line += PD_LINE) {
        for (size_t i = 0; i < PD_LINE; i++) {
            sums[i] += values[line + i] * values[line + i];
        }
    }
    float total = 0;
    for (size_t i = 0; i < PD_LINE; i++) {
        total += sums[i];
    }
    return 1 / sqrtf(total + NORM_EPSILON);
}

static void scale_each(float *values, size_t count, float scale)
{
    for (size_t i = 0; i < count; i++) {
        values[i] *= scale;
    }
}

static float step_size(const pd_selective_scan *scan, float raw)
{
    const float step = raw > SOFTPLUS_IS_LINEAR ? raw : log1pf(expf(raw));
    const float raised = step < scan->least_step ? scan->least_step : step; /* which keeps a NaN */
    return raised > scan->most_step ? scan->most_step : raised;
}

/* Puts a token in a row of the chunk. */
static void load_token(head_part *part, size_t token, size_t row)
{
    const pd_recurrence *job = part->job;
    const size_t head = part->head;
    const size_t key_head = head / (job->heads / job->key_heads);
    const size_t size = job->key_size;
    float *query = part->queries + row * pd_whole_lines(size);
    float *key = part->keys + row * pd_whole_lines(size);
    part->kernels->widen(pd_vector_of(job->queries, key_head, token), job->dtype, size, query);
    part->kernels->widen(pd_vector_of(job->keys, key_head, token), job->dtype, size, key);
    const char *value = pd_vector_of(job->values, head, token);
    part->kernels->widen(value + part->first_column * pd_dtype_size(job->dtype), job->dtype,
                         part->columns, part->values + row * job->task_columns);

    const size_t at = token * job->heads + head;
    if (job->scan) {
        const float step = step_size(job->scan, job->scan->steps[at] + job->scan->biases[head]);
        part->decays[row] = expf(-expf(job->scan->log_rates[head]) * step);
        part->gains[row] = step;
        return;
    }
    part->decays[row] = expf(job->delta->log_decays[at]);
    part->gains[row] = job->delta->betas[at];
    float query_scale = 1 / sqrtf((float)size);
    if (job->delta->normalizes) {
        query_scale *= inverse_length(query, size);
        scale_each(key, size, inverse_length(key, size));
    }
    scale_each(query, size, query_scale);
}

static void store_output(const head_part *part, size_t token, size_t row)
{
    const pd_recurrence *job = part->job;
    float *sums = part->sums + row * job->task_columns;
    if (job->scan) {
        const float skip = job->scan->skips[part->head];
        const float *values = part->values + row * job->task_columns;
        for (size_t i = 0; i < part->columns; i++) {
            sums[i] += skip * values[i];
        }
    }
    char *out = pd_vector_of(job->out, part->head, token);
    part->kernels->narrow(sums, part->columns, job->out_dtype,
                          out + part->first_column * pd_dtype_size(job->out_dtype));
}

/* The task's first column in a state. */
static float *columns_of(const head_part *part, int32_t state)
{
    const pd_recurrence *job = part->job;
    const size_t matrix = (size_t)state * job->heads + part->head;
    return job->states + matrix * job->key_size * job->value_size + part->first_column;
}

/* Runs a strip that has fewer than PD_STRIP columns, on a copy that is filled up with zeros. */
static void recur_on_copy(const head_part *part, const pd_strip *strip, size_t columns)
{
    const size_t bytes = columns * sizeof(float);
    memset(part->room, 0, strip->depth * PD_STRIP * sizeof(float));
    for (size_t row = 0; row < strip->depth; row++) {
        memcpy(part->room + row * PD_STRIP, strip->from + row * strip->from_stride, bytes);
    }
    pd_strip padded = *strip;
    padded.from = padded.to = part->room;
    padded.from_stride = padded.to_stride = PD_STRIP;
    part->kernels->recur(&padded);
    for (size_t row = 0; row < strip->depth; row++) {
        memcpy(strip->to + row * strip->to_stride, part->room + row * PD_STRIP, bytes);
    }
}

/* Takes the chunk's tokens from one state to another, and prefetches the state `next`. */
static void advance(const head_part *part, size_t tokens, int32_t source, int32_t target,
                    int32_t next)
{
    static const float zeros[PD_STRIP];
    const pd_recurrence *job = part->job;
    /* Memory is fastest in order, so a task that has a whole head fetches it row after row. */
    const bool has_whole_rows = part->columns == job->value_size;
    /* What decays for long would be subnormal, on which some CPUs are a hundred times slower. */
    const pd_float_mode mode = pd_flush_subnormals();
    for (size_t column = 0; column < part->columns; column += PD_STRIP) {
        pd_strip strip = {.from = zeros,
                          .to = columns_of(part, target) + column,
                          .to_stride = job->value_size,
                          .room = part->room,
                          .depth = job->key_size,
                          .tokens = tokens,
                          .queries = part->queries,
                          .keys = part->keys,
                          .key_stride = pd_whole_lines(job->key_size),
                          .values = part->values + column,
                          .out = part->sums + column,
                          .value_stride = job->task_columns,
                          .decays = part->decays,
                          .gains = part->gains,
                          .corrects = !job->scan};
        if (source != PD_NO_STATE) {
            strip.from = columns_of(part, source) + column;
            strip.from_stride = job->value_size;
        }
        if (column + PD_STRIP > part->columns) {
            recur_on_copy(part, &strip, part->columns - column);
            break;
        }
        if (next != PD_NO_STATE) {
            strip.ahead =
                columns_of(part, next) + (has_whole_rows ? column * job->key_size : column);
            strip.ahead_stride = has_whole_rows ? PD_STRIP : job->value_size;
        }
        part->kernels->recur(&strip);
    }
    pd_set_float_mode(mode);
}

static void take_segment(head_part *part, size_t segment)
{
    const pd_segments segments = part->job->segments;
    int32_t source = segments.sources[segment];
    const int32_t target = segments.targets[segment];
    const int32_t next = segment + 1 < segments.count ? segments.sources[segment + 1] : PD_NO_STATE;
    const size_t end = (size_t)segments.ends[segment];
    for (size_t first = pd_segment_start(segments, segment); first < end; first += CHUNK) {
        const size_t tokens = pd_min_size(CHUNK, end - first);
        for (size_t row = 0; row < tokens; row++) {
            load_token(part, first + row, row);
        }
        advance(part, tokens, source, target, first + tokens == end ? next : PD_NO_STATE);
        for (size_t row = 0; row < tokens; row++) {
            store_output(part, first + row, row);
        }
        source = target;
    }
}

static void run_recurrence(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_recurrence *job = (const pd_recurrence *)work;
    const size_t tasks_of_a_head = work->tasks / job->heads;
    head_part part = {.job = job, .kernels = kernels, .queries = scratch};
    part.keys = part.queries + CHUNK * pd_whole_lines(job->key_size);
    part.values = part.keys + CHUNK * pd_whole_lines(job->key_size);
    part.sums = part.values + CHUNK * job->task_columns;
    part.room = part.sums + CHUNK * job->task_columns;
    if (job->value_size % PD_STRIP) { /* the kernel then reads past what `widen` fills */
        memset(part.values, 0, CHUNK * job->task_columns * sizeof(float));
    }
    for (size_t task; pd_next_task(work, &task);) {
        part.head = task / tasks_of_a_head;
        part.first_column = task % tasks_of_a_head * job->task_columns;
        part.columns = pd_min_size(job->task_columns, job->value_size - part.first_column);
        for (size_t segment = 0; segment < job->segments.count; segment++) {
            take_segment(&part, segment);
        }
    }
}

/* How many strips a task gets, so that the last thread is done soonest. Each task prepares the
 * head's queries and keys again, which costs about a quarter of a strip. */
static size_t strips_of_a_task(size_t heads, size_t strips, size_t threads)
{
    size_t best = 1;
    size_t least_time = SIZE_MAX;
    for (size_t size = 1; size <= strips; size++) {
        const size_t rounds = pd_parts(heads * pd_parts(strips, size), threads);
        const size_t time = rounds * (4 * size + 1);
        if (time <= least_time) {
            least_time = time;
            best = size;
        }
    }
    return best;
}

void pd_plan_recurrence(pd_recurrence *job, size_t threads)
{
    const size_t strips = pd_parts(job->value_size, PD_STRIP);
    job->task_columns = strips_of_a_task(job->heads, strips, threads) * PD_STRIP;
    const size_t chunk_floats = 2 * CHUNK * (pd_whole_lines(job->key_size) + job->task_columns);
    const size_t state_size = job->heads * job->key_size * job->value_size;
    job->work = (pd_work){.run = run_recurrence,
                          .scratch_floats = chunk_floats + job->key_size * PD_STRIP,
                          .cost = (4 * job->tokens + 16 * job->segments.count) * state_size,
                          .tasks = job->heads * pd_parts(job->value_size, job->task_columns)};
}
