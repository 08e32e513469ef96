/* Kernels on a sketch: weights that are rounded to bytes. kernels.h states their layout. */

#define BYTE_ROWS ((size_t)(8 / LINE_VECTORS))

INLINE float root_of_sum(vf squares)
{
    float sum = 0;
    for (size_t i = 0; i < LANES; i++) {
        sum += squares[i];
    }
    return sqrtf(sum);
}

INLINE vf v_size(vf value)
{
    return (vf)((vu)value & 0x7FFFFFFFU);
}

INLINE vf centred(const pd_rounding *job, size_t column)
{
    return (v_load(job->values + column) - v_load(job->mean + column)) *
           v_load(job->scales + column);
}

KERNEL pd_rounded to_bytes(const pd_rounding *job)
{
    vf peaks[4] = {{0}};
    vf norms[4] = {{0}};
    for (size_t first = 0; first < job->depth; first += 4 * LANES) {
        UNROLL
        for (size_t v = 0; v < 4; v++) {
            const vf value = v_load(job->values + first + v * LANES);
            peaks[v] = v_max(peaks[v], v_size(centred(job, first + v * LANES)));
            norms[v] = v_fma(value, value, norms[v]);
        }
    }
    const float peak = largest_lane(v_max(v_max(peaks[0], peaks[1]), v_max(peaks[2], peaks[3])));
    const float step = peak > 1e-30F ? peak / 127 : 0;
    const vf inverse = v_all(step > 0 ? 1 / step : 0);
    /* Adding this leaves 128 more than the nearest integer in the low byte. */
    const vf rounder = v_all(0x1.8p23F + 128);
    vf losses[4] = {{0}};
    vf sizes[4] = {{0}};
    for (size_t word = 0; word < job->depth / 4; word += LANES) {
        vu packed = {0};
        UNROLL
        for (size_t byte = 0; byte < 4; byte++) {
            const vf value = centred(job, pd_column_of(word, byte));
            const vf shifted = v_fma(value, inverse, rounder);
            const vf lost = v_fma(rounder - shifted, v_all(step), value);
            packed |= ((vu)shifted & 255U) << 8 * byte;
            losses[byte] = v_fma(lost, lost, losses[byte]);
            sizes[byte] = v_fma(value, value, sizes[byte]);
        }
        UNROLL
        for (size_t i = 0; i < LANES; i++) {
            job->words[(word + i) * PD_LINE] = packed[i];
        }
    }
    return (pd_rounded){step, root_of_sum(losses[0] + losses[1] + losses[2] + losses[3]),
                        root_of_sum(sizes[0] + sizes[1] + sizes[2] + sizes[3]),
                        root_of_sum(norms[0] + norms[1] + norms[2] + norms[3])};
}

INLINE void write_bounds(const pd_estimates *job, size_t row, size_t lane, vu sum)
{
    const pd_state *state = &job->states[row];
    const pd_sheet *sheet = job->sheet;
    const vf dot = __builtin_convertvector((vi)(sum - state->offset), vf);
    const vf middle = v_fma(v_load(sheet->step + lane) * state->step, dot,
                            v_load(job->centre + lane) + state->shift);
    vf error = v_load(sheet->rest + lane) + state->rest;
    error = v_fma(v_load(sheet->norm + lane), v_all(state->by_norm), error);
    error = v_fma(v_load(sheet->size + lane), v_all(state->by_size), error);
    error = v_fma(v_load(sheet->loss + lane), v_all(state->by_loss), error);
    v_store(job->upper + row * job->stride + lane, middle + error);
    v_store(job->lower + row * job->stride + lane, middle - error);
}

INLINE void estimate_tile(const pd_estimates *job, size_t first, size_t rows)
{
    const uint32_t *words = job->sheet->words;
    const int16_t *values = job->states[first].values;
    const size_t depth = job->depth;
    vu sums[BYTE_ROWS][LINE_VECTORS] = {{{0}}};
    NO_UNROLL
    for (size_t left = depth / 4; left; left--, words += PD_LINE, values += 4) {
        __builtin_prefetch((const char *)words + job->ahead, 0, 2);
        vu halves[2][LINE_VECTORS];
        UNROLL
        for (size_t v = 0; v < LINE_VECTORS; v++) {
            vu word = (vu)v_load(words + v * LANES);
            IN_REGISTER(word);
            halves[0][v] = word & 0x00FF00FFU;
            halves[1][v] = (vu)((v_shorts)word >> 8);
        }
        UNROLL
        for (size_t r = 0; r < rows; r++) {
            UNROLL
            for (size_t half = 0; half < 2; half++) {
                const vu pair = v_all_words(values + r * depth + 2 * half);
                UNROLL
                for (size_t v = 0; v < LINE_VECTORS; v++) {
                    sums[r][v] += v_multiply_pairs(halves[half][v], pair);
                    IN_REGISTER(sums[r][v]);
                }
            }
        }
    }
    UNROLL
    for (size_t r = 0; r < rows; r++) {
        UNROLL
        for (size_t v = 0; v < LINE_VECTORS; v++) {
            write_bounds(job, first + r, v * LANES, sums[r][v]);
        }
    }
}

KERNEL void estimate(const pd_estimates *job)
{
    size_t row = 0;
    for (; row + BYTE_ROWS <= job->rows; row += BYTE_ROWS) {
        estimate_tile(job, row, BYTE_ROWS);
    }
    for (; row + 2 <= job->rows; row += 2) {
        estimate_tile(job, row, 2);
    }
    if (row < job->rows) {
        estimate_tile(job, row, 1);
    }
}
