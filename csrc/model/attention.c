#include "model/attention.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define CHUNK ((size_t)64)

/* The queries of one token in a tile, and the positions that it sees. */
typedef struct {
    size_t first_query, end_query, first, end;
    const int32_t *slots;
} member;

/* Up to PD_QUERIES queries that read one head of the pool. */
typedef struct {
    const pd_attention *job;
    const pd_kernels *kernels;
    size_t head, first_query, count, member_count;
    member members[PD_QUERIES];
    pd_softmax softmax;
    float *queries, *scores, *sums, *copies;
} tile;

static size_t group_of(const pd_attention *job)
{
    return job->heads / job->pool_heads;
}

/* Points to the keys or values of these positions in the pool, and starts to fetch them. */
static void fetch(const tile *part, const member *who, bool keys, const void **lines)
{
    const pd_attention *job = part->job;
    const pd_heads pool = keys ? job->key_pool : job->value_pool;
    const size_t bytes = (keys ? job->key_size : job->value_size) * pd_dtype_size(job->dtype);
    for (size_t i = 0; i < who->end - who->first; i++) {
        const char *line = pd_vector_of(pool, part->head, (size_t)who->slots[who->first + i]);
        for (size_t offset = 0; offset < bytes; offset += 64) {
            __builtin_prefetch(line + offset);
        }
        lines[i] = line;
    }
}

/* Points to the float32 vectors of these positions, each in whole lines. */
static void gather(const tile *part, const member *who, bool keys, const void **lines)
{
    const pd_attention *job = part->job;
    const size_t size = keys ? job->key_size : job->value_size;
    fetch(part, who, keys, lines);
    if (job->dtype != PD_FLOAT32 || size % PD_LINE) {
        part->kernels->widen_each(lines, who->end - who->first, job->dtype, size, part->copies);
    }
}

/* Scores these keys for these queries, or adds up their values. `scores` starts at `origin`. */
static void read_positions(const tile *part, member who, size_t origin, bool keys)
{
    if (who.first >= who.end) {
        return;
    }
    const void *lines[CHUNK];
    gather(part, &who, keys, lines);
    float *scores = part->scores + (who.first - origin) * PD_QUERIES;
    const size_t width = pd_whole_lines(part->job->value_size);
    if (keys) {
        const void *values[CHUNK];
        fetch(part, &who, false, values); /* they arrive while the keys are scored */
        part->kernels->scores(&(pd_scores){part->queries, who.first_query, who.end_query,
                                           part->job->key_size, lines, who.end - who.first,
                                           scores});
    } else {
        part->kernels->mix(&(pd_mix){.x = scores + who.first_query,
                                     .rows = who.end_query - who.first_query,
                                     .x_stride = 1,
                                     .x_step = PD_QUERIES,
                                     .depth = who.end - who.first,
                                     .lines = lines,
                                     .width = width,
                                     .out = part->sums + who.first_query * width,
                                     .out_stride = width});
    }
}

static member within(member who, size_t first, size_t end)
{
    who.first = pd_max_size(who.first, first);
    who.end = pd_min_size(who.end, end);
    return who;
}

/* Splits some members into runs that begin [first, end) with the same slots. Each run reads what it
 * has in common once, and then the same is done with what is left. Each member reads in order. */
static void read_chunk(const tile *part, size_t first, size_t end, bool keys)
{
    size_t done[PD_QUERIES];
    for (size_t m = 0; m < part->member_count; m++) {
        done[m] = pd_max_size(part->members[m].first, first);
    }
    for (size_t m = 0; m < part->member_count; m++) {
        const member *own = &part->members[m];
        while (done[m] < pd_min_size(own->end, end)) {
            member run = within(*own, done[m], end);
            size_t last = m + 1;
            for (; last < part->member_count; last++) {
                const member *next = &part->members[last];
                if (done[last] > run.first) { /* its window starts later: catch up first */
                    run.end =
                        next->slots == own->slots ? pd_min_size(run.end, done[last]) : run.end;
                    break;
                }
                const size_t most = done[last] == run.first ? pd_min_size(run.end, next->end) : 0;
                size_t same = next->slots == own->slots ? most : run.first;
                while (same < most && next->slots[same] == own->slots[same]) {
                    same++;
                }
                if (same <= run.first) {
                    break;
                }
                run.end = same;
                run.end_query = next->end_query;
            }
            read_positions(part, run, first, keys);
            for (size_t i = m; i < last; i++) {
                done[i] = run.end;
            }
        }
    }
}

/* A position that a query does not see keeps its score of -inf. */
static void add_position_bias(const tile *part, size_t first, size_t end)
{
    const pd_position_bias bias = part->job->bias;
    const ptrdiff_t reach = (ptrdiff_t)bias.reach;
    const size_t group = group_of(part->job);
    for (size_t q = 0; q < part->count; q++) {
        const size_t head = part->head * group + (part->first_query + q) % group;
        const float *centre = bias.values + head * (2 * bias.reach + 1) + bias.reach;
        const ptrdiff_t origin = bias.origins[(part->first_query + q) / group];
        for (size_t position = first; position < end; position++) {
            ptrdiff_t distance = (ptrdiff_t)position - origin;
            distance = distance < -reach ? -reach : distance;
            distance = distance > reach ? reach : distance;
            float *score = part->scores + (position - first) * PD_QUERIES + q;
            *score = *score == -INFINITY ? *score : *score + centre[distance];
        }
    }
}

static void take_chunk(tile *part, size_t first, size_t end)
{
    for (size_t i = 0; i < (end - first) * PD_QUERIES; i++) {
        part->scores[i] = -INFINITY;
    }
    read_chunk(part, first, end, true);
    if (part->job->bias.values) {
        add_position_bias(part, first, end);
    }
    part->kernels->soften(part->scores, end - first, part->count, part->job->cap, &part->softmax);
    const size_t width = pd_whole_lines(part->job->value_size);
    for (size_t q = 0; q < part->count; q++) {
        const float shrink = part->softmax.shrink[q];
        for (size_t i = 0; i < width && shrink != 1; i++) {
            part->sums[q * width + i] *= shrink;
        }
    }
    read_chunk(part, first, end, false);
}

/* A query's number counts the heads of one group for each token in turn. */
static void load_queries(tile *part)
{
    const size_t first_query = part->first_query;
    const pd_attention *job = part->job;
    const size_t group = group_of(job);
    memset(part->queries, 0, job->key_size * PD_QUERIES * sizeof(float));
    memset(part->sums, 0, part->count * pd_whole_lines(job->value_size) * sizeof(float));
    memset(&part->softmax, 0, sizeof part->softmax);
    part->member_count = 0;
    for (size_t q = 0; q < part->count; q++) {
        const size_t token = (first_query + q) / group;
        const size_t head = part->head * group + (first_query + q) % group;
        if (q == 0 || head % group == 0) {
            const size_t end = (size_t)job->positions[token] + 1;
            part->members[part->member_count++] = (member){
                q, q, end - pd_min_size(end, job->window), end, job->slots + job->starts[token]};
        }
        part->members[part->member_count - 1].end_query++;
        const char *query = pd_vector_of(job->queries, head, token);
        part->kernels->widen(query, job->dtype, job->key_size, part->copies);
        for (size_t d = 0; d < job->key_size; d++) {
            part->queries[d * PD_QUERIES + q] = part->copies[d] * job->scale;
        }
        part->softmax.top[q] = job->sinks ? fmaxf(job->sinks[head], -FLT_MAX) : -FLT_MAX;
        part->softmax.total[q] = job->sinks ? expf(job->sinks[head] - part->softmax.top[q]) : 0;
    }
}

static void compute_tile(tile *part)
{
    const size_t first_query = part->first_query;
    const pd_attention *job = part->job;
    load_queries(part);
    size_t first = SIZE_MAX;
    size_t end = 0;
    for (size_t m = 0; m < part->member_count; m++) {
        first = pd_min_size(first, part->members[m].first);
        end = pd_max_size(end, part->members[m].end);
    }
    for (size_t next; first < end; first = next) {
        next = pd_min_size((first / CHUNK + 1) * CHUNK, end);
        take_chunk(part, first, next);
    }
    const size_t group = group_of(job);
    for (size_t q = 0; q < part->count; q++) {
        float *sums = part->sums + q * pd_whole_lines(job->value_size);
        const float share = 1 / part->softmax.total[q];
        for (size_t i = 0; i < job->value_size; i++) {
            sums[i] *= share;
        }
        const size_t head = part->head * group + (first_query + q) % group;
        char *out = pd_vector_of(job->out, head, (first_query + q) / group);
        part->kernels->narrow(sums, job->value_size, job->dtype, out);
    }
}

static void attend(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    const pd_attention *job = (const pd_attention *)work;
    const size_t tiles = work->tasks / job->pool_heads;
    tile part;
    part.job = job;
    part.kernels = kernels;
    part.queries = scratch;
    part.scores = part.queries + job->key_size * PD_QUERIES;
    part.sums = part.scores + CHUNK * PD_QUERIES;
    part.copies = part.sums + PD_QUERIES * pd_whole_lines(job->value_size);
    for (size_t task; pd_next_task(work, &task);) {
        const size_t *cut = job->cuts + tiles - 1 - task % tiles; /* a prompt's longest first */
        part.head = task / tiles;
        part.first_query = cut[0];
        part.count = cut[1] - cut[0];
        compute_tile(&part);
    }
}

bool pd_attention_fits(const pd_attention *job)
{
    uint32_t top = 0;
    for (size_t i = 0; i < job->slot_count; i++) {
        top = (uint32_t)job->slots[i] > top ? (uint32_t)job->slots[i] : top;
    }
    bool fits = top < job->capacity && top <= INT32_MAX && job->heads % job->pool_heads == 0;
    for (size_t t = 0; t < job->tokens; t++) {
        fits &= job->starts[t] >= 0 && job->positions[t] >= 0 &&
                (size_t)job->starts[t] + (size_t)job->positions[t] < job->slot_count;
    }
    return fits;
}

/* Whether a token gains from a tile with the one before: they share half of what either sees. */
static bool goes_with_previous(const pd_attention *job, size_t token)
{
    const int32_t *positions = job->positions + token - 1;
    const size_t last = pd_max_size((size_t)positions[0], (size_t)positions[1]);
    const size_t middle = last - pd_min_size(last + 1, job->window) / 2;
    return middle <= pd_min_size((size_t)positions[0], (size_t)positions[1]) &&
           job->slots[(size_t)job->starts[token - 1] + middle] ==
               job->slots[(size_t)job->starts[token] + middle];
}

static void store_new_keys_and_values(const pd_attention *job)
{
    const size_t size = pd_dtype_size(job->dtype);
    for (size_t t = 0; t < job->tokens; t++) {
        const size_t slot = (size_t)job->slots[(size_t)job->starts[t] + (size_t)job->positions[t]];
        for (size_t head = 0; head < job->pool_heads; head++) {
            memcpy(pd_vector_of(job->key_pool, head, slot), pd_vector_of(job->keys, head, t),
                   job->key_size * size);
            memcpy(pd_vector_of(job->value_pool, head, slot), pd_vector_of(job->values, head, t),
                   job->value_size * size);
        }
    }
}

void pd_plan_attention(pd_attention *job, size_t threads)
{
    if (job->keys.data) {
        store_new_keys_and_values(job);
    }
    const size_t group = group_of(job);
    const size_t most = job->tokens * job->heads < 2 * threads * PD_QUERIES ? PD_LINE : PD_QUERIES;
    size_t tiles = 0;
    size_t seen = 0;
    job->cuts[0] = 0;
    for (size_t t = 0; t < job->tokens; t++) {
        seen += pd_min_size((size_t)job->positions[t] + 1, job->window);
        if (t && ((t + 1) * group - job->cuts[tiles] > most || !goes_with_previous(job, t))) {
            job->cuts[++tiles] = t * group;
        }
        for (; (t + 1) * group - job->cuts[tiles] > PD_QUERIES; tiles++) {
            job->cuts[tiles + 1] = job->cuts[tiles] + PD_QUERIES;
        }
    }
    job->cuts[++tiles] = job->tokens * group;
    const size_t widest = pd_whole_lines(pd_max_size(job->key_size, job->value_size));
    job->work = (pd_work){.run = attend,
                          .scratch_floats = PD_QUERIES * (2 * widest + CHUNK) + CHUNK * widest,
                          .cost = seen * (job->heads + 8 * job->pool_heads) *
                                  (job->key_size + job->value_size),
                          .tasks = tiles * job->pool_heads};
}
