/* Convolutions and recurrences. Each lane runs the same scalar program on a column of its own. */

KERNEL void convolve(const pd_taps *job)
{
    const size_t width = job->width;
    for (size_t first = 0; first < job->tokens * width; first += width) {
        for (size_t column = 0; column < width; column += LANES) {
            vf sum = v_load(job->bias + column);
            for (size_t at = column; at < job->taps * width; at += width) {
                sum = v_fma(v_load(job->weights + at), v_load(job->inputs + first + at), sum);
            }
            v_store(job->out + first + column, sum);
        }
    }
}

#define STRIP_VECTORS (PD_STRIP / LANES)

/* recalled += key S, for the state that the job starts from. */
INLINE void recall(const pd_strip *job, const float *key, vf recalled[STRIP_VECTORS])
{
    const float *from = job->from;
    NO_UNROLL
    for (size_t row = 0; row < job->depth; row++, from += job->from_stride) {
        const vf weight = v_all(key[row]);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            recalled[v] = v_fma(weight, v_load(from + v * LANES), recalled[v]);
        }
    }
}

/* One pass over the state, for one token. If it `looks_ahead`, it also does what `recall` would for
 * the next token, in the same order. Between tokens the state lies in the job's room, since rows
 * that are far apart would evict each other from the L1 cache. */
INLINE void take_token(const pd_strip *job, size_t token, const vf update[STRIP_VECTORS],
                       bool looks_ahead, vf recalled[STRIP_VECTORS])
{
    const bool is_last = token + 1 == job->tokens;
    const float *from = token ? job->room : job->from;
    const size_t from_stride = token ? PD_STRIP : job->from_stride;
    float *to = is_last ? job->to : job->room;
    const size_t to_stride = is_last ? job->to_stride : PD_STRIP;
    const float *ahead = is_last && !looks_ahead ? job->ahead : NULL;
    const size_t ahead_stride = job->ahead_stride;
    const size_t depth = job->depth;
    const float *key = job->keys + token * job->key_stride;
    const float *next_key = key + job->key_stride;
    const float *query = job->queries + token * job->key_stride;
    const vf kept = v_all(job->decays[token]);
    vf sums[STRIP_VECTORS] = {{0}};
    NO_UNROLL
    for (size_t row = 0; row < depth; row++) {
        if (ahead) {
            __builtin_prefetch(ahead + row * ahead_stride, 0, 2);
            __builtin_prefetch(ahead + row * ahead_stride + PD_LINE, 0, 2);
        }
        const vf key_weight = v_all(key[row]);
        const vf query_weight = v_all(query[row]);
        const vf next_weight = v_all(looks_ahead ? next_key[row] : 0);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            const vf before = v_load(from + row * from_stride + v * LANES);
            const vf after = v_fma(before, kept, key_weight * update[v]);
            v_store(to + row * to_stride + v * LANES, after);
            sums[v] = v_fma(query_weight, after, sums[v]);
            if (looks_ahead) {
                recalled[v] = v_fma(next_weight, after, recalled[v]);
            }
        }
    }
    UNROLL
    for (size_t v = 0; v < STRIP_VECTORS; v++) {
        v_store(job->out + token * job->value_stride + v * LANES, sums[v]);
    }
}

KERNEL void recur(const pd_strip *job)
{
    vf recalled[STRIP_VECTORS] = {{0}};
    if (job->corrects) {
        recall(job, job->keys, recalled);
    }
    for (size_t token = 0; token < job->tokens; token++) {
        vf update[STRIP_VECTORS];
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            const vf value = v_load(job->values + token * job->value_stride + v * LANES);
            update[v] = v_fma(v_all(-job->decays[token]), recalled[v], value) * job->gains[token];
            recalled[v] = v_all(0);
        }
        if (job->corrects && token + 1 < job->tokens) {
            take_token(job, token, update, true, recalled);
        } else {
            take_token(job, token, update, false, recalled);
        }
    }
}
