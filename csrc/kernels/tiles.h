/* Products of small matrices, in tiles whose sums stay in registers. kernels.h states their order
 * of summation, which no choice of tile here may change. */

/* A tile of this many rows by four vectors of sums leaves registers for what they are made from. */
#define TILE_ROWS ((size_t)(REGISTERS == 32 ? 6 : 3))

/* Runs `tile(first row, rows, ...)` over all rows, with each number of rows as a constant. */
#define IN_TILES(count, tile, ...)                                                                 \
    do {                                                                                           \
        size_t row = 0;                                                                            \
        for (; row + TILE_ROWS <= (count); row += TILE_ROWS) {                                     \
            tile(row, TILE_ROWS, __VA_ARGS__);                                                     \
        }                                                                                          \
        if (TILE_ROWS > 3 && row + 3 <= (count)) {                                                 \
            tile(row, 3, __VA_ARGS__);                                                             \
            row += 3;                                                                              \
        }                                                                                          \
        if (row + 2 == (count)) {                                                                  \
            tile(row, 2, __VA_ARGS__);                                                             \
        } else if (row < (count)) {                                                                \
            tile(row, 1, __VA_ARGS__);                                                             \
        }                                                                                          \
    } while (0)

/* How far the prefetching of a `pd_mix` has come, and how many cache lines each tile adds. */
typedef struct {
    size_t line, offset, share;
} fetching;

INLINE void mix_tile(size_t first, size_t rows, const pd_mix *job, fetching *fetch, size_t column,
                     size_t vectors)
{
    for (size_t i = 0; i < fetch->share && fetch->line < job->ahead_lines; i++) {
        __builtin_prefetch(job->ahead + fetch->line * job->ahead_stride + fetch->offset, 0, 2);
        fetch->offset = fetch->offset + 64 < job->ahead_bytes ? fetch->offset + 64 : 0;
        fetch->line += fetch->offset == 0;
    }
    const float *x = job->x + first * job->x_stride;
    float *out = job->out + first * job->out_stride + column;
    const size_t x_stride = job->x_stride;
    const size_t follows = job->follows;
    vf sums[TILE_ROWS][4];
    UNROLL
    for (size_t r = 0; r < rows; r++) {
        UNROLL
        for (size_t v = 0; v < vectors; v++) {
            sums[r][v] = v_load(out + r * job->out_stride + v * LANES);
        }
    }
    NO_UNROLL
    for (size_t k = 0; k < job->depth; k++, x += job->x_step) {
        const char *line = (const char *)job->lines[k] + column * sizeof(float);
        for (size_t at = 0; follows && at < vectors * sizeof(vf); at += 64) {
            __builtin_prefetch(line + follows + at, 0, 2);
        }
        vf inputs[TILE_ROWS];
        UNROLL
        for (size_t r = 0; r < rows; r++) {
            inputs[r] = v_all(x[r * x_stride]);
            IN_REGISTER(inputs[r]);
        }
        UNROLL
        for (size_t v = 0; v < vectors; v++) {
            vf value = load_vector(line, PD_FLOAT32, v);
            IN_REGISTER(value);
            UNROLL
            for (size_t r = 0; r < rows; r++) {
                sums[r][v] = v_fma(inputs[r], value, sums[r][v]);
                IN_REGISTER(sums[r][v]);
            }
        }
    }
    UNROLL
    for (size_t r = 0; r < rows; r++) {
        UNROLL
        for (size_t v = 0; v < vectors; v++) {
            v_store(out + r * job->out_stride + v * LANES, sums[r][v]);
        }
    }
}

KERNEL void mix(const pd_mix *job)
{
    fetching fetch = {0, 0, 0};
    if (job->ahead_lines) {
        const size_t tiles = pd_parts(job->rows, TILE_ROWS) * pd_parts(job->width, 4 * LANES);
        fetch.share = pd_parts(job->ahead_lines * pd_parts(job->ahead_bytes, 64), tiles);
    }
    size_t column = 0;
    for (; column + 4 * LANES <= job->width; column += 4 * LANES) {
        IN_TILES(job->rows, mix_tile, job, &fetch, column, 4);
    }
    for (; column < job->width; column += LINE_VECTORS * LANES) {
        IN_TILES(job->rows, mix_tile, job, &fetch, column, LINE_VECTORS);
    }
}
