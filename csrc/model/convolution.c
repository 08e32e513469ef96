#include "model/convolution.h"

#include <string.h>

/* A task holds so many tokens at a time, of so many channels. */
#define CHUNK ((size_t)8)
#define FEWEST_CHANNELS ((size_t)64)
#define MOST_CHANNELS ((size_t)512)

/* The channels of one task. Each array has rows of `width` floats. */
typedef struct {
    const pd_convolution *job;
    const pd_kernels *kernels;
    size_t offset; /* the bytes before its first channel */
    size_t count, width;
    float *weights, *bias;
    float *inputs; /* a state, and then a chunk */
    float *sums, *room;
} band;

static void load_weights(const band *part)
{
    const pd_convolution *job = part->job;
    const char *weight = job->weight + part->offset * job->taps;
    part->kernels->widen(weight, job->dtype, part->count * job->taps, part->inputs);
    memset(part->weights, 0, job->taps * part->width * sizeof(float));
    for (size_t tap = 0; tap < job->taps; tap++) {
        for (size_t channel = 0; channel < part->count; channel++) {
            part->weights[tap * part->width + channel] = part->inputs[channel * job->taps + tap];
        }
    }
    if (job->bias) {
        part->kernels->widen(job->bias + part->offset, job->dtype, part->count, part->bias);
    } else {
        memset(part->bias, 0, part->width * sizeof(float));
    }
}

/* Where the task's channels are in a row of the states or of the output. */
static char *in_row(const band *part, char *rows, size_t row)
{
    return rows + row * part->job->channels * pd_dtype_size(part->job->dtype) + part->offset;
}

static void take_chunk(const band *part, size_t first, size_t tokens)
{
    const pd_convolution *job = part->job;
    const pd_kernels *kernels = part->kernels;
    const size_t width = part->width;
    for (size_t t = 0; t < tokens; t++) {
        const char *x = job->x + (ptrdiff_t)(first + t) * job->x_stride + part->offset;
        kernels->widen(x, job->dtype, part->count, part->inputs + (job->taps - 1 + t) * width);
    }
    kernels->convolve(&(pd_taps){.inputs = part->inputs,
                                 .weights = part->weights,
                                 .bias = part->bias,
                                 .tokens = tokens,
                                 .taps = job->taps,
                                 .width = width,
                                 .out = part->sums});
    if (job->applies_silu) {
        if (job->dtype != PD_FLOAT32) {
            pd_round_through(part->room, job->dtype, kernels, part->sums, tokens * width);
        }
        kernels->gate(part->sums, tokens * width, 1, 0);
    }
    for (size_t t = 0; t < tokens; t++) {
        char *out = in_row(part, job->out, first + t);
        kernels->narrow(part->sums + t * width, part->count, job->dtype, out);
    }
    memmove(part->inputs, part->inputs + tokens * width, (job->taps - 1) * width * sizeof(float));
}

static void take_segment(const band *part, size_t segment)
{
    const pd_convolution *job = part->job;
    const size_t rows = job->taps - 1;
    const int32_t source = job->segments.sources[segment];
    for (size_t row = 0; row < rows; row++) {
        float *input = part->inputs + row * part->width;
        if (source == PD_NO_STATE) {
            memset(input, 0, part->width * sizeof(float));
        } else {
            const char *stored = in_row(part, job->states, (size_t)source * rows + row);
            part->kernels->widen(stored, job->dtype, part->count, input);
        }
    }
    const size_t end = (size_t)job->segments.ends[segment];
    for (size_t first = pd_segment_start(job->segments, segment); first < end; first += CHUNK) {
        take_chunk(part, first, pd_min_size(CHUNK, end - first));
    }
    const size_t target = (size_t)job->segments.targets[segment];
    for (size_t row = 0; row < rows; row++) {
        char *stored = in_row(part, job->states, target * rows + row);
        part->kernels->narrow(part->inputs + row * part->width, part->count, job->dtype, stored);
    }
}

static void run_convolution(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_convolution *job = (const pd_convolution *)work;
    const size_t most = job->task_channels;
    band part = {.job = job, .kernels = kernels, .weights = scratch};
    part.bias = part.weights + job->taps * most;
    part.inputs = part.bias + most;
    part.sums = part.inputs + (job->taps - 1 + CHUNK) * most;
    part.room = part.sums + CHUNK * most;
    for (size_t task; pd_next_task(work, &task);) {
        part.offset = task * most * pd_dtype_size(job->dtype);
        part.count = pd_min_size(most, job->channels - task * most);
        part.width = pd_whole_lines(part.count);
        load_weights(&part);
        for (size_t segment = 0; segment < job->segments.count; segment++) {
            take_segment(&part, segment);
        }
    }
}

void pd_plan_convolution(pd_convolution *job, size_t threads)
{
    const size_t rounds = pd_parts(job->channels, threads * MOST_CHANNELS);
    const size_t share = pd_parts(job->channels, threads * rounds);
    job->task_channels = pd_parts(share, FEWEST_CHANNELS) * FEWEST_CHANNELS;
    const size_t rows = job->tokens + job->segments.count + 1; /* states and weights count too */
    job->work = (pd_work){.run = run_convolution,
                          .scratch_floats = (2 * job->taps + 3 * CHUNK) * job->task_channels,
                          .cost = rows * job->channels * (4 * job->taps + 16),
                          .tasks = pd_parts(job->channels, job->task_channels)};
}
