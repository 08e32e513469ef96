#include "stack_trial.h"

#include "arena.h"
#include "values.h"

#define MOST_SUBLAYERS (3 * MOST_TRIAL_LAYERS)
/* So large that no norm magnifies an error much, however narrow it is. */
#define EPSILON 0.25F

typedef struct {
    stack_trial trial;
    const pd_kernels *kernels;
    arena arenas[5];
    pd_stack stack;
    pd_sublayer sublayers[MOST_SUBLAYERS];
    pd_pools cross_pools[MOST_SUBLAYERS];
    float *cos, *sin; /* a row for each position */
    float *bias;
} model;

/* Tokens [first, end) of a sequence, whose inputs are the rows of `x`. */
typedef struct {
    const char *x;
    size_t length, first, end;
    size_t source_start; /* its cross-attention sees the slots from here to the last */
} sequence;

static arena *with_room(model *self)
{
    for (size_t i = 0; i < LENGTH(self->arenas); i++) {
        if (self->arenas[i].count < LENGTH(self->arenas[i].blocks)) {
            return &self->arenas[i];
        }
    }
    abort();
}

static float *random_floats(model *self, size_t count, double size)
{
    float *values = take(with_room(self), pd_whole_lines(count) * sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = (float)random_between(&self->trial.seed, -size, size);
    }
    return values;
}

static char *random_values(model *self, size_t count, double size)
{
    char *values = take_values(with_room(self), self->trial.dtype, count);
    self->kernels->narrow(random_floats(self, count, size), count, self->trial.dtype, values);
    return values;
}

static pd_linear random_linear(model *self, size_t depth, size_t outputs)
{
    return (pd_linear){.weight = random_values(self, depth * outputs, 1.5 / sqrt((double)depth)),
                       .bias = self->trial.biased ? random_values(self, outputs, 0.5) : NULL,
                       .dtype = self->trial.dtype,
                       .layout = self->trial.has_one_projection ? PD_BY_INPUT : PD_BY_OUTPUT,
                       .depth = depth,
                       .outputs = outputs};
}

static pd_norm_weights random_norm(model *self, size_t width)
{
    return (pd_norm_weights){.weight = random_values(self, width, 1.5),
                             .bias = self->trial.centres ? random_values(self, width, 0.5) : NULL,
                             .epsilon = EPSILON,
                             .centres = self->trial.centres};
}

static pd_heads heads_at(const model *self, char *data, size_t slots)
{
    const size_t bytes = self->trial.head_size * pd_dtype_size(self->trial.dtype);
    return (pd_heads){data, (ptrdiff_t)(slots * bytes), (ptrdiff_t)bytes};
}

static pd_sublayer random_attention(model *self, pd_sublayer_kind kind)
{
    const stack_trial trial = self->trial;
    const size_t keys = trial.pool_heads * trial.head_size;
    const size_t queries = trial.group * keys;
    const bool is_self = kind == PD_SELF_ATTENTION;
    const bool is_joint = is_self && trial.has_one_projection;
    pd_sublayer made = {.kind = kind,
                        .input_count = is_self && !is_joint ? 3 : 1,
                        .head_size = trial.head_size,
                        .pool_heads = trial.pool_heads,
                        .window = is_self && trial.is_causal ? trial.window : SIZE_MAX,
                        .scale = 1 / sqrtf((float)trial.head_size)};
    made.inputs[0] = random_linear(self, trial.width, is_joint ? queries + 2 * keys : queries);
    for (size_t i = 1; i < made.input_count; i++) {
        made.inputs[i] = random_linear(self, trial.width, keys);
    }
    made.output = random_linear(self, queries, trial.width);
    if (is_self && trial.has_head_norms) {
        made.query_norm = random_norm(self, trial.head_size);
        made.key_norm = random_norm(self, trial.head_size);
    }
    return made;
}

static pd_sublayer random_feed_forward(model *self)
{
    const stack_trial trial = self->trial;
    pd_sublayer made = {.kind = PD_FEED_FORWARD,
                        .input_count = trial.gated ? 2 : 1,
                        .activation = {trial.activation, .linear = 1.5F, .cubic = 0.0625F}};
    for (size_t i = 0; i < made.input_count; i++) {
        made.inputs[i] = random_linear(self, trial.width, trial.inner_width);
    }
    made.output = random_linear(self, trial.inner_width, trial.width);
    return made;
}

static void make_model(model *self)
{
    const stack_trial trial = self->trial;
    const size_t slots = trial.source_length;
    const size_t pool_size = trial.pool_heads * slots * trial.head_size;
    size_t count = 0;
    for (size_t layer = 0; layer < trial.layers; layer++) {
        self->sublayers[count++] = random_attention(self, PD_SELF_ATTENTION);
        if (slots) {
            pd_pools *pools = &self->cross_pools[count];
            pools->keys = heads_at(self, random_values(self, pool_size, 1), slots);
            pools->values = heads_at(self, random_values(self, pool_size, 1), slots);
            pools->capacity = slots;
            self->sublayers[count++] = random_attention(self, PD_CROSS_ATTENTION);
        }
        self->sublayers[count++] = random_feed_forward(self);
    }
    /* As in Marian, a post-norm stack's input may have no norm. */
    for (size_t i = trial.is_post_norm && trial.biased ? 1 : 0; i < count; i++) {
        self->sublayers[i].norm = random_norm(self, trial.width);
    }
    self->stack = (pd_stack){self->sublayers,    count,       random_norm(self, trial.width),
                             trial.is_post_norm, trial.dtype, trial.width};
    self->cos = random_floats(self, trial.longest * trial.head_size, 1);
    self->sin = random_floats(self, trial.longest * trial.head_size, 1);
    const size_t bias_count = trial.pool_heads * trial.group * (2 * trial.bias_reach + 1);
    self->bias = trial.bias_reach ? random_floats(self, bias_count, 2) : NULL;
}

/* The scalar code. */

static double *zeros(arena *memory, size_t count)
{
    return memset(take(memory, count * sizeof(double)), 0, count * sizeof(double));
}

static void exact_norm(pd_norm_weights norm, pd_dtype dtype, size_t width, double *values)
{
    if (!norm.weight) {
        return;
    }
    double mean = 0;
    for (size_t i = 0; norm.centres && i < width; i++) {
        mean += values[i] / (double)width;
    }
    double variance = 0;
    for (size_t i = 0; i < width; i++) {
        variance += (values[i] - mean) * (values[i] - mean) / (double)width;
    }
    for (size_t i = 0; i < width; i++) {
        values[i] =
            (values[i] - mean) / sqrt(variance + norm.epsilon) * value_at(norm.weight, dtype, i) +
            (norm.bias ? value_at(norm.bias, dtype, i) : 0);
    }
}

/* Outputs [first, first + count) for each row. */
static double *exact_product(arena *memory, pd_linear linear, const double *x, size_t rows,
                             size_t first, size_t count)
{
    double *out = zeros(memory, rows * count);
    for (size_t i = 0; i < rows * count; i++) {
        const size_t o = first + i % count;
        out[i] = linear.bias ? value_at(linear.bias, linear.dtype, o) : 0;
        for (size_t d = 0; d < linear.depth; d++) {
            const size_t at =
                linear.layout == PD_BY_INPUT ? d * linear.outputs + o : o * linear.depth + d;
            out[i] += x[i / count * linear.depth + d] * value_at(linear.weight, linear.dtype, at);
        }
    }
    return out;
}

static double exact_activation(pd_activation_function function, double x)
{
    if (function.kind == PD_SIGMOID_GATE) {
        return x / (1 + exp(-(function.linear * x + function.cubic * x * x * x)));
    }
    if (function.kind == PD_SIGMOID) {
        return 1 / (1 + exp(-x));
    }
    if (function.kind == PD_SOFTPLUS) {
        return fmax(x, 0) + log1p(exp(-fabs(x)));
    }
    if (function.kind == PD_TANH) {
        return tanh(x);
    }
    return function.kind == PD_EXACT_GELU ? x * erfc(-x / sqrt(2)) / 2 : fmax(x, 0);
}

static double *exact_feed_forward(arena *memory, const pd_sublayer *sublayer, const double *x,
                                  size_t rows)
{
    const size_t width = sublayer->output.depth;
    double *inner = exact_product(memory, sublayer->inputs[0], x, rows, 0, width);
    double *factors =
        exact_product(memory, sublayer->inputs[sublayer->input_count - 1], x, rows, 0, width);
    for (size_t i = 0; i < rows * width; i++) {
        inner[i] = exact_activation(sublayer->activation, inner[i]);
        inner[i] *= sublayer->input_count == 2 ? factors[i] : 1;
    }
    return inner;
}

/* `vectors` is [positions, heads, size]. */
static void exact_head_preparation(const model *self, pd_norm_weights norm, double *vectors,
                                   size_t length, size_t heads)
{
    const size_t size = self->trial.head_size;
    for (size_t v = 0; v < length * heads; v++) {
        double *vector = vectors + v * size;
        const float *cos = self->cos + v / heads * size;
        const float *sin = self->sin + v / heads * size;
        exact_norm(norm, self->trial.dtype, size, vector);
        for (size_t i = 0, j = size / 2; self->trial.has_rope && j < size; i++, j++) {
            const double a = vector[i];
            vector[i] = a * cos[i] - vector[j] * sin[i];
            vector[j] = vector[j] * cos[j] + a * sin[j];
        }
    }
}

/* Returns [slots, heads, size]. */
static double *exact_pool(arena *memory, const model *self, pd_heads pool, size_t first_slot)
{
    const stack_trial trial = self->trial;
    const size_t count = (trial.source_length - first_slot) * trial.pool_heads * trial.head_size;
    double *out = zeros(memory, count);
    for (size_t i = 0; i < count; i++) {
        const size_t v = i / trial.head_size;
        const char *vector =
            pd_vector_of(pool, v % trial.pool_heads, first_slot + v / trial.pool_heads);
        out[i] = value_at(vector, trial.dtype, i % trial.head_size);
    }
    return out;
}

static double exact_bias(const model *self, size_t head, size_t query, size_t key)
{
    const double reach = (double)self->trial.bias_reach;
    const double distance = fmin(fmax((double)key - (double)query, -reach), reach);
    return self->bias[head * (2 * self->trial.bias_reach + 1) + (size_t)(distance + reach)];
}

typedef struct {
    double *keys, *values; /* [positions, heads, size] */
    size_t length;
} exact_cache;

static void exact_head(const model *self, const pd_sublayer *sublayer, exact_cache cache,
                       size_t position, size_t head, const double *query, double *out)
{
    const stack_trial trial = self->trial;
    const bool is_self = sublayer->kind == PD_SELF_ATTENTION;
    const size_t end = is_self && trial.is_causal ? position + 1 : cache.length;
    double total = 0;
    for (size_t k = end - pd_min_size(end, sublayer->window); k < end; k++) {
        const size_t at = (k * trial.pool_heads + head / trial.group) * trial.head_size;
        double score = is_self && self->bias ? exact_bias(self, head, position, k) : 0;
        for (size_t i = 0; i < trial.head_size; i++) {
            score += query[i] * cache.keys[at + i] * sublayer->scale;
        }
        const double weight = exp(score);
        total += weight;
        for (size_t i = 0; i < trial.head_size; i++) {
            out[i] += weight * cache.values[at + i];
        }
    }
    for (size_t i = 0; i < trial.head_size; i++) {
        out[i] /= total;
    }
}

static double *exact_attention(arena *memory, const model *self, size_t index, const double *x,
                               sequence text)
{
    const stack_trial trial = self->trial;
    const pd_sublayer *sublayer = &self->sublayers[index];
    const pd_linear *inputs = sublayer->inputs;
    const size_t heads = trial.pool_heads * trial.group;
    const size_t width = sublayer->output.depth;
    const size_t key_width = width / trial.group;
    double *queries = exact_product(memory, inputs[0], x, text.length, 0, width);
    exact_cache cache = {.length = text.length};
    if (sublayer->kind == PD_CROSS_ATTENTION) {
        cache.keys = exact_pool(memory, self, self->cross_pools[index].keys, text.source_start);
        cache.values = exact_pool(memory, self, self->cross_pools[index].values, text.source_start);
        cache.length = trial.source_length - text.source_start;
    } else if (sublayer->input_count == 1) {
        cache.keys = exact_product(memory, inputs[0], x, text.length, width, key_width);
        cache.values =
            exact_product(memory, inputs[0], x, text.length, width + key_width, key_width);
    } else {
        cache.keys = exact_product(memory, inputs[1], x, text.length, 0, key_width);
        cache.values = exact_product(memory, inputs[2], x, text.length, 0, key_width);
    }
    if (sublayer->kind == PD_SELF_ATTENTION) {
        exact_head_preparation(self, sublayer->query_norm, queries, text.length, heads);
        exact_head_preparation(self, sublayer->key_norm, cache.keys, text.length, trial.pool_heads);
    }
    double *out = zeros(memory, text.length * width);
    for (size_t v = 0; v < text.length * heads; v++) {
        const size_t at = v * trial.head_size;
        exact_head(self, sublayer, cache, v / heads, v % heads, queries + at, out + at);
    }
    return out;
}

static double *exact_pass(arena *memory, const model *self, sequence text)
{
    const pd_stack *stack = &self->stack;
    const size_t count = text.length * stack->width;
    double *residual = zeros(memory, count);
    double *normed = zeros(memory, count);
    for (size_t i = 0; i < count; i++) {
        residual[i] = value_at(text.x, stack->dtype, i);
    }
    for (size_t index = 0;; index++) {
        const pd_sublayer *sublayer = &self->sublayers[index];
        memcpy(normed, residual, count * sizeof *normed);
        for (size_t at = 0; at < count; at += stack->width) {
            exact_norm(index == stack->count ? stack->final_norm : sublayer->norm, stack->dtype,
                       stack->width, normed + at);
        }
        if (index == stack->count) {
            return normed;
        }
        double *inner = sublayer->kind == PD_FEED_FORWARD
                            ? exact_feed_forward(memory, sublayer, normed, text.length)
                            : exact_attention(memory, self, index, normed, text);
        double *update =
            exact_product(memory, sublayer->output, inner, text.length, 0, stack->width);
        for (size_t i = 0; i < count; i++) {
            residual[i] = (stack->is_post_norm ? normed[i] : residual[i]) + update[i];
        }
    }
}

/* The core. */

/* One thread, which takes all the tasks of jobs that were planned for more. */
typedef struct {
    pd_team team;
    const pd_kernels *kernels;
    size_t threads;
} lone_team;

static size_t planned_threads(pd_team *team)
{
    return ((lone_team *)team)->threads;
}

static bool run_alone(pd_team *team, pd_work *work)
{
    arena memory = {.count = 0};
    run(&memory, work, ((lone_team *)team)->kernels);
    free_all(&memory);
    return work->next >= work->tasks;
}

/* Pools for so many tokens, in which every slot of self-attention holds NaN. */
static void make_pools(model *self, size_t slots, pd_pools *pools)
{
    const stack_trial trial = self->trial;
    const size_t size = trial.pool_heads * slots * trial.head_size;
    memcpy(pools, self->cross_pools, sizeof self->cross_pools);
    for (size_t i = 0; i < self->stack.count; i++) {
        if (self->sublayers[i].kind == PD_SELF_ATTENTION) {
            pools[i].keys = heads_at(self, take_values(with_room(self), trial.dtype, size), slots);
            pools[i].values =
                heads_at(self, take_values(with_room(self), trial.dtype, size), slots);
            pools[i].capacity = slots;
            pools[i].slots = NULL;
        }
    }
}

static int32_t *take_indices(arena *memory, size_t count)
{
    return take(memory, count * sizeof(int32_t));
}

/* Reads the sequences' tokens, with their slots in reverse, and gives the results of every
 * `stride`th. Returns false if the core refuses. */
static bool read_tokens(const model *self, const sequence *texts, size_t count,
                        const pd_pools *pools, size_t stride, size_t threads, char *out)
{
    const stack_trial trial = self->trial;
    const size_t row_bytes = trial.width * pd_dtype_size(trial.dtype);
    const size_t rope_bytes = trial.head_size * sizeof(float);
    size_t tokens = 0;
    size_t slot_count = 0;
    for (size_t s = 0; s < count; s++) {
        tokens += texts[s].end - texts[s].first;
        slot_count += texts[s].length;
    }
    arena memory = {.count = 0};
    char *x = take_values(&memory, trial.dtype, tokens * trial.width);
    float *cos = take(&memory, tokens * rope_bytes);
    float *sin = take(&memory, tokens * rope_bytes);
    int32_t *positions = take_indices(&memory, tokens);
    int32_t *starts = take_indices(&memory, tokens);
    int32_t *last_seen = take_indices(&memory, tokens);
    int32_t *cross_starts = take_indices(&memory, tokens);
    int32_t *cross_last_seen = take_indices(&memory, tokens);
    int32_t *slots = take_indices(&memory, slot_count);
    int32_t *cross_slots = take_indices(&memory, trial.source_length);
    int32_t *wanted = take_indices(&memory, pd_parts(tokens, stride));
    for (size_t s = 0, t = 0, start = 0; s < count; start += texts[s++].length) {
        for (size_t p = texts[s].first; p < texts[s].end; p++, t++) {
            memcpy(x + t * row_bytes, texts[s].x + p * row_bytes, row_bytes);
            memcpy(cos + t * trial.head_size, self->cos + p * trial.head_size, rope_bytes);
            memcpy(sin + t * trial.head_size, self->sin + p * trial.head_size, rope_bytes);
            positions[t] = (int32_t)p;
            starts[t] = (int32_t)start;
            last_seen[t] = (int32_t)(trial.is_causal ? p : texts[s].length - 1);
            cross_starts[t] = (int32_t)texts[s].source_start;
            cross_last_seen[t] = (int32_t)trial.source_length - 1 - cross_starts[t];
            wanted[t / stride] = (int32_t)(t / stride * stride);
        }
    }
    for (size_t i = 0; i < slot_count; i++) {
        slots[i] = (int32_t)(slot_count - 1 - i);
    }
    for (size_t i = 0; i < trial.source_length; i++) {
        cross_slots[i] = (int32_t)i;
    }
    const pd_pass pass = {
        .x = x,
        .tokens = tokens,
        .positions = positions,
        .context = {slots, starts, last_seen, slot_count},
        .cross_context = {cross_slots, cross_starts, cross_last_seen, trial.source_length},
        .pools = pools,
        .cos = trial.has_rope ? cos : NULL,
        .sin = sin,
        .rope_size = trial.head_size,
        .bias = self->bias,
        .bias_heads = trial.pool_heads * trial.group,
        .bias_reach = trial.bias_reach,
        .wanted = wanted,
        .wanted_count = out ? pd_parts(tokens, stride) : 0,
        .out = out,
        .workspace = take(&memory, pd_workspace_bytes(&self->stack, tokens))};
    lone_team team = {{planned_threads, run_alone}, self->kernels, threads};
    const bool done =
        pd_pass_fits(&self->stack, &pass) && pd_run_stack(&self->stack, &pass, &team.team);
    free_all(&memory);
    return done;
}

static bool is_near_exact(const model *self, sequence text, const char *got)
{
    const stack_trial trial = self->trial;
    const double rounding = trial.dtype == PD_FLOAT32 ? 0x1p-22 /* the kernels' own errors count */
                            : trial.dtype == PD_FLOAT16 ? 0x1p-11
                                                        : 0x1p-8;
    arena memory = {.count = 0};
    const double *exact = exact_pass(&memory, self, text);
    double worst = 0;
    for (size_t at = 0; at < text.length * trial.width && !isnan(worst); at += trial.width) {
        double squares = 0;
        for (size_t i = at; i < at + trial.width; i++) {
            squares += pow(value_at(got, trial.dtype, i) - exact[i], 2);
        }
        const double error = sqrt(squares / (double)trial.width) / rounding;
        worst = error <= worst ? worst : error;
    }
    free_all(&memory);
    /* About 1 is usual. A narrow token's error is that of few values, and strays further. */
    CHECK(worst <= 8 + 256 / (double)trial.width, "a token is off by %g roundings", worst);
    return true;
}

static bool has_the_same_bits_alone(model *self, sequence text, const char *expected)
{
    uint64_t *state = &self->trial.seed;
    const size_t row_bytes = self->trial.width * pd_dtype_size(self->trial.dtype);
    pd_pools pools[MOST_SUBLAYERS];
    make_pools(self, text.length, pools);
    const size_t cut = self->trial.is_causal ? below(state, text.length) : 0;
    text.end = cut;
    CHECK(!cut || read_tokens(self, &text, 1, pools, 1, 1, NULL), "up to token %zu", cut);

    text.first = cut;
    text.end = text.length;
    const size_t stride = 1 + below(state, 3);
    const size_t count = pd_parts(text.length - cut, stride);
    char *got = take_values(with_room(self), self->trial.dtype, count * self->trial.width);
    CHECK(read_tokens(self, &text, 1, pools, stride, 1 + below(state, 8), got), "from %zu", cut);
    for (size_t i = 0; i < count; i++) {
        CHECK(memcmp(got + i * row_bytes, expected + (cut + i * stride) * row_bytes, row_bytes) ==
                  0,
              "token %zu, after a cut at %zu", cut + i * stride, cut);
    }
    return true;
}

static bool check_stack(model *self)
{
    const stack_trial trial = self->trial;
    const size_t row_bytes = trial.width * pd_dtype_size(trial.dtype);
    make_model(self);
    CHECK(pd_stack_fits(&self->stack), "%zu sublayers", self->stack.count);

    uint64_t *state = &self->trial.seed;
    sequence *texts = take(with_room(self), trial.sequences * sizeof *texts);
    const char *x = random_values(self, trial.sequences * trial.longest * trial.width, 1.5);
    size_t tokens = 0;
    for (size_t s = 0; s < trial.sequences; s++) {
        const size_t length = s ? 1 + below(state, trial.longest) : trial.longest;
        texts[s] = (sequence){x + tokens * row_bytes, length, .end = length,
                              .source_start = below(state, trial.source_length)};
        tokens += length;
    }
    pd_pools pools[MOST_SUBLAYERS];
    make_pools(self, tokens, pools);
    char *out = take_values(with_room(self), trial.dtype, tokens * trial.width);
    CHECK(read_tokens(self, texts, trial.sequences, pools, 1, trial.threads, out), "all tokens");
    for (size_t s = 0; s < trial.sequences; s++) {
        CHECK(is_near_exact(self, texts[s], out + (texts[s].x - x)), "sequence %zu", s);
    }
    const sequence pick = texts[below(state, trial.sequences)];
    return has_the_same_bits_alone(self, pick, out + (pick.x - x));
}

bool stack_passes(const pd_kernels *kernels, stack_trial trial)
{
    model self = {.trial = trial, .kernels = kernels};
    const bool passed = check_stack(&self);
    for (size_t i = 0; i < LENGTH(self.arenas); i++) {
        free_all(&self.arenas[i]);
    }
    return passed;
}
