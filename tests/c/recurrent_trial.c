#include "trials.h"

#include "arena.h"
#include "model/convolution.h"
#include "model/recurrence.h"
#include "values.h"

#define CAPACITY ((size_t)4)

/* Segments that fork, work in place, and overwrite each other's sources. None starts from a state
 * that nothing has written, since those hold NaNs. */
static pd_segments random_segments(arena *memory, recurrent_trial *trial)
{
    int32_t *ends = take(memory, trial->segments * sizeof *ends);
    int32_t *sources = take(memory, trial->segments * sizeof *sources);
    int32_t *targets = take(memory, trial->segments * sizeof *targets);
    size_t tokens = 0;
    for (size_t s = 0; s < trial->segments; s++) {
        tokens += 1 + below(&trial->seed, below(&trial->seed, 3) ? trial->longest : 1);
        ends[s] = (int32_t)tokens;
        const size_t earlier = below(&trial->seed, s + 1);
        sources[s] = earlier < s ? targets[earlier] : PD_NO_STATE;
        targets[s] = (int32_t)below(&trial->seed, CAPACITY);
    }
    return (pd_segments){ends, sources, targets, trial->segments};
}

/* The same work, with a segment for each token. */
static pd_segments token_by_token(arena *memory, pd_segments whole, size_t tokens)
{
    int32_t *ends = take(memory, tokens * sizeof *ends);
    int32_t *sources = take(memory, tokens * sizeof *sources);
    int32_t *targets = take(memory, tokens * sizeof *targets);
    for (size_t s = 0; s < whole.count; s++) {
        const size_t first = pd_segment_start(whole, s);
        for (size_t t = first; t < (size_t)whole.ends[s]; t++) {
            ends[t] = (int32_t)t + 1;
            sources[t] = t == first ? whole.sources[s] : whole.targets[s];
            targets[t] = whole.targets[s];
        }
    }
    return (pd_segments){ends, sources, targets, tokens};
}

/* Puts a segment's source in its target, in a pool of float64, and returns that. */
static double *start_segment(pd_segments segments, size_t segment, double *pool, size_t size)
{
    double *target = pool + (size_t)segments.targets[segment] * size;
    if (segments.sources[segment] == PD_NO_STATE) {
        return memset(target, 0, size * sizeof *pool);
    }
    return memmove(target, pool + (size_t)segments.sources[segment] * size, size * sizeof *pool);
}

static char *random_values(arena *memory, pd_dtype dtype, size_t count, uint64_t *state)
{
    char *values = take_values(memory, dtype, count);
    fill_values(values, dtype, count, state);
    return values;
}

static float *random_floats(arena *memory, size_t count, double low, double high, uint64_t *state)
{
    float *values = take(memory, count * sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = (float)random_between(state, low, high);
    }
    return values;
}

/* `window` has a channel's last inputs, and takes in the token's. */
static bool is_convolved(const pd_convolution *job, size_t token, size_t channel, double *window)
{
    const pd_dtype dtype = job->dtype;
    memmove(window, window + 1, (job->taps - 1) * sizeof *window);
    window[job->taps - 1] = value_at(job->x + (ptrdiff_t)token * job->x_stride, dtype, channel);
    double exact = job->bias ? value_at(job->bias, dtype, channel) : 0;
    double size = fabs(exact);
    for (size_t tap = 0; tap < job->taps; tap++) {
        const double term = window[tap] * value_at(job->weight, dtype, channel * job->taps + tap);
        exact += term;
        size += fabs(term);
    }
    double error = (double)(job->taps + 1) * 0x1p-24 * size;
    if (job->applies_silu) { /* whose slope is under 1.1 */
        const double rounding = dtype == PD_FLOAT32 ? 0 : dtype == PD_FLOAT16 ? 0x1p-11 : 0x1p-8;
        error = 1.1 * (error + rounding * fabs(exact)) + 1e-6 * (1 + fabs(exact));
        exact /= 1 + exp(-exact);
    }
    const double got = value_at(job->out, dtype, token * job->channels + channel);
    CHECK(is_near(got, exact, error, dtype), "token %zu, channel %zu: %.9g for %.9g", token,
          channel, got, exact);
    return true;
}

static bool check_convolution(const pd_kernels *kernels, recurrent_trial trial, arena *memory)
{
    const pd_dtype dtype = trial.dtype;
    const pd_segments segments = random_segments(memory, &trial);
    const size_t tokens = pd_segment_start(segments, segments.count);
    const size_t channels = trial.key_heads * trial.group * trial.value_size;
    const size_t gap = below(&trial.seed, 3);
    const size_t out_bytes = tokens * channels * width(dtype);
    const size_t pool_bytes = CAPACITY * (trial.taps - 1) * channels * width(dtype);
    pd_convolution job = {.x_stride = (ptrdiff_t)((channels + gap) * width(dtype)),
                          .states = take_values(memory, dtype, pool_bytes / width(dtype)),
                          .out = take_values(memory, dtype, tokens * channels),
                          .dtype = dtype,
                          .tokens = tokens,
                          .channels = channels,
                          .taps = trial.taps,
                          .applies_silu = below(&trial.seed, 2),
                          .segments = segments};
    job.x = random_values(memory, dtype, tokens * (channels + gap) - gap, &trial.seed);
    job.weight = random_values(memory, dtype, channels * trial.taps, &trial.seed);
    job.bias = below(&trial.seed, 2) ? random_values(memory, dtype, channels, &trial.seed) : NULL;
    CHECK(pd_segments_fit(segments, tokens, CAPACITY), "%zu tokens", tokens);
    pd_plan_convolution(&job, trial.threads);
    run(memory, &job.work, kernels);

    double *pool = take(memory, CAPACITY * channels * trial.taps * sizeof *pool);
    for (size_t s = 0; s < segments.count; s++) {
        double *windows = start_segment(segments, s, pool, channels * trial.taps);
        for (size_t t = pd_segment_start(segments, s); t < (size_t)segments.ends[s]; t++) {
            for (size_t c = 0; c < channels; c++) {
                CHECK(is_convolved(&job, t, c, windows + c * trial.taps), "segment %zu", s);
            }
        }
    }

    const char *out = job.out;
    const char *states = job.states;
    job.out = take_values(memory, dtype, tokens * channels);
    job.states = take_values(memory, dtype, pool_bytes / width(dtype));
    job.segments = token_by_token(memory, segments, tokens);
    pd_plan_convolution(&job, 1 + below(&trial.seed, 20));
    run(memory, &job.work, kernels);
    CHECK(memcmp(job.out, out, out_bytes) == 0, "outputs, token by token");
    CHECK(memcmp(job.states, states, pool_bytes) == 0, "states, token by token");
    return true;
}

/* What a token brings to a head, by the rules in model/recurrence.h. */
typedef struct {
    const char *query, *key, *value;
    double query_scale, key_scale, decay, gain, skip;
} exact_token;

static double inverse_length(const pd_recurrence *job, const char *vector)
{
    double squares = 1e-6;
    for (size_t i = 0; i < job->key_size; i++) {
        squares += pow(value_at(vector, job->dtype, i), 2);
    }
    return 1 / sqrt(squares);
}

static exact_token token_of(const pd_recurrence *job, size_t token, size_t head)
{
    const size_t key_head = head * job->key_heads / job->heads;
    const size_t at = token * job->heads + head;
    exact_token exact = {.query = pd_vector_of(job->queries, key_head, token),
                         .key = pd_vector_of(job->keys, key_head, token),
                         .value = pd_vector_of(job->values, head, token),
                         .query_scale = 1,
                         .key_scale = 1};
    if (job->scan) {
        const double step = log1p(exp((double)job->scan->steps[at] + job->scan->biases[head]));
        exact.gain = fmin(fmax(step, job->scan->least_step), job->scan->most_step);
        exact.decay = exp(-exact.gain * exp((double)job->scan->log_rates[head]));
        exact.skip = job->scan->skips[head];
        return exact;
    }
    if (job->delta->normalizes) {
        exact.query_scale = inverse_length(job, exact.query);
        exact.key_scale = inverse_length(job, exact.key);
    }
    exact.query_scale /= sqrt((double)job->key_size);
    exact.decay = exp((double)job->delta->log_decays[at]);
    exact.gain = job->delta->betas[at];
    return exact;
}

/* Advances a column of a state, whose last item is the largest size that any other has had. */
static bool is_advanced(const pd_recurrence *job, const exact_token *token, const char *out,
                        size_t index, double *column)
{
    const size_t depth = job->key_size;
    const double value = value_at(token->value, job->dtype, index);
    double update = value;
    for (size_t i = 0; i < depth; i++) {
        column[i] *= token->decay;
        if (!job->scan) {
            update -= value_at(token->key, job->dtype, i) * token->key_scale * column[i];
        }
    }
    double exact = token->skip * value;
    double query_size = 0;
    for (size_t i = 0; i < depth; i++) {
        column[i] += value_at(token->key, job->dtype, i) * token->key_scale * token->gain * update;
        column[depth] = fmax(column[depth], fabs(column[i]));
        const double query = value_at(token->query, job->dtype, i) * token->query_scale;
        exact += query * column[i];
        query_size += fabs(query);
    }
    /* The trial's states forget, so errors do not pile up over its tokens. */
    const double size = query_size * column[depth] + fabs(token->skip * value);
    const double got = value_at(out, job->out_dtype, index);
    CHECK(is_near(got, exact, (double)(depth + 64) * 0x1p-24 * size, job->out_dtype),
          "column %zu: %.9g for %.9g", index, got, exact);
    return true;
}

static bool is_near_float64(const pd_recurrence *job, arena *memory)
{
    const size_t column_size = job->key_size + 1;
    const size_t state_size = job->heads * job->value_size * column_size;
    double *pool = take(memory, CAPACITY * state_size * sizeof *pool);
    for (size_t s = 0; s < job->segments.count; s++) {
        double *state = start_segment(job->segments, s, pool, state_size);
        const size_t end = (size_t)job->segments.ends[s];
        for (size_t t = pd_segment_start(job->segments, s); t < end; t++) {
            for (size_t head = 0; head < job->heads; head++) {
                const exact_token token = token_of(job, t, head);
                double *column = state + head * job->value_size * column_size;
                for (size_t i = 0; i < job->value_size; i++, column += column_size) {
                    CHECK(is_advanced(job, &token, pd_vector_of(job->out, head, t), i, column),
                          "token %zu, head %zu", t, head);
                }
            }
        }
    }
    return true;
}

/* Of [tokens, heads, size]. */
static pd_heads as_heads(char *data, pd_dtype dtype, size_t heads, size_t size)
{
    const ptrdiff_t bytes = (ptrdiff_t)(size * width(dtype));
    return (pd_heads){data, bytes, (ptrdiff_t)heads * bytes};
}

static bool check_recurrence(const pd_kernels *kernels, recurrent_trial trial, bool is_scan,
                             arena *memory)
{
    uint64_t *state = &trial.seed;
    const pd_dtype dtype = trial.dtype;
    const pd_segments segments = random_segments(memory, &trial);
    const size_t tokens = pd_segment_start(segments, segments.count);
    const size_t heads = trial.key_heads * trial.group;

    pd_delta_rule delta = {.normalizes = below(state, 2)};
    delta.log_decays = random_floats(memory, tokens * heads, -0.5, 0, state);
    /* With a beta above 2 / |key|^2, a state would grow without end. */
    const double most_beta = delta.normalizes ? 1 : 0.25 / (double)trial.key_size;
    delta.betas = random_floats(memory, tokens * heads, most_beta / 8, most_beta, state);
    pd_selective_scan scan = {.least_step = 0.1F, .most_step = below(state, 2) ? INFINITY : 2};
    scan.steps = random_floats(memory, tokens * heads, -4, below(state, 4) ? 3 : 100, state);
    scan.biases = random_floats(memory, heads, -1, 1, state);
    scan.log_rates = random_floats(memory, heads, -1, 1, state);
    scan.skips = random_floats(memory, heads, -1, 1, state);

    pd_recurrence job = {.delta = is_scan ? NULL : &delta,
                         .scan = is_scan ? &scan : NULL,
                         .dtype = dtype,
                         .out_dtype = is_scan ? PD_FLOAT32 : dtype,
                         .tokens = tokens,
                         .heads = heads,
                         .key_heads = trial.key_heads,
                         .key_size = trial.key_size,
                         .value_size = trial.value_size,
                         .segments = segments};
    const size_t key_count = tokens * trial.key_heads * trial.key_size;
    const size_t value_count = tokens * heads * trial.value_size;
    const size_t pool_bytes = CAPACITY * heads * trial.key_size * trial.value_size * sizeof(float);
    char *queries = random_values(memory, dtype, key_count, state);
    char *keys = random_values(memory, dtype, key_count, state);
    char *values = random_values(memory, dtype, value_count, state);
    char *out = take_values(memory, job.out_dtype, value_count);
    void *states = take(memory, pool_bytes);
    job.queries = as_heads(queries, dtype, trial.key_heads, trial.key_size);
    job.keys = as_heads(keys, dtype, trial.key_heads, trial.key_size);
    job.values = as_heads(values, dtype, heads, trial.value_size);
    job.out = as_heads(out, job.out_dtype, heads, trial.value_size);
    job.states = states;
    pd_plan_recurrence(&job, trial.threads);
    run(memory, &job.work, kernels);
    CHECK(is_near_float64(&job, memory), "%s", is_scan ? "scan" : "delta rule");

    job.out.data = take_values(memory, job.out_dtype, value_count);
    job.states = take(memory, pool_bytes);
    job.segments = token_by_token(memory, segments, tokens);
    pd_plan_recurrence(&job, 1 + below(state, 20));
    run(memory, &job.work, kernels);
    CHECK(memcmp(job.out.data, out, value_count * width(job.out_dtype)) == 0, "token by token");
    CHECK(memcmp((void *)job.states, states, pool_bytes) == 0, "states, token by token");
    return true;
}

bool convolution_passes(const pd_kernels *kernels, recurrent_trial trial)
{
    arena memory = {.count = 0};
    const bool passed = check_convolution(kernels, trial, &memory);
    free_all(&memory);
    return passed;
}

bool recurrence_passes(const pd_kernels *kernels, recurrent_trial trial, bool is_scan)
{
    arena memory = {.count = 0};
    const bool passed = check_recurrence(kernels, trial, is_scan, &memory);
    free_all(&memory);
    return passed;
}
