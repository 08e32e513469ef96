/* Dot products of rows of x with rows of weights, in tiles whose sums stay in registers.
 *
 * x is packed so that a tile's rows are one stream, a piece of which stays in the L1 cache while
 * the weights pass it, in the dtype in which they are stored. A tile takes its rows of weights from
 * far apart, and the next tile takes the rows after those: memory is fastest on a few long streams.
 *
 * Each lane sums its own columns of a piece in turn. The lanes are then added up, and so are the
 * pieces. No shape of a tile changes that order.
 *
 * Where `pairs` is true, x and the weights stay bfloat16, and a lane takes two columns at once. */

#define DOT_ROWS ((size_t)6)
/* The longest piece, in vectors. With DOT_ROWS of them, that is 24 KiB. */
#define PIECE_VECTORS (4096 / sizeof(vf))
/* With several tiles of x, so many rows of each stream pass one before the next has its turn. That
 * saves loading x into the L1 cache again. A single tile is faster if the streams are unbroken. */
#define RUN_LENGTH ((size_t)16)

INLINE size_t columns_in_a_vector(bool pairs)
{
    return pairs ? 2 * LANES : LANES;
}

INLINE vf load_columns(const char *from, pd_dtype dtype, bool pairs)
{
    return pairs ? v_load(from) : load_vector(from, dtype, 0);
}

INLINE vf add_products(vf x, vf weights, vf sums, bool pairs)
{
    if (pairs) {
        return V_DOT_PAIRS(x, weights, sums);
    }
    return V_ACCUMULATE(x, weights, sums);
}

/* The first row of a tile. The tiles are as even as they can be, since a small one is slow. */
INLINE size_t first_row_of(size_t tile, size_t rows)
{
    return tile * rows / pd_parts(rows, DOT_ROWS);
}

/* Enough sums to keep the arithmetic busy, and registers left for what they are made from. */
INLINE size_t outputs_in_a_tile(size_t rows)
{
    return REGISTERS == 32 || rows <= 2 ? PD_PANEL : PD_PANEL / 2;
}

INLINE void pack_row(const char *row, size_t depth, pd_dtype dtype, bool pairs, float *out,
                     size_t out_stride)
{
    const size_t size = pd_dtype_size(dtype);
    const size_t columns = columns_in_a_vector(pairs);
    const size_t whole = depth / PD_DOT_STEP * PD_DOT_STEP;
    for (size_t i = 0; i < whole; i += columns, out += out_stride) {
        v_store(out, load_columns(row + i * size, dtype, pairs));
    }
    if (whole < depth) {
        char rest[PD_DOT_STEP * sizeof(float)] = {0};
        memcpy(rest, row + whole * size, (depth - whole) * size);
        for (size_t i = 0; i < PD_DOT_STEP; i += columns, out += out_stride) {
            v_store(out, load_columns(rest + i * size, dtype, pairs));
        }
    }
}

/* A tile's rows take turns, one vector each. */
INLINE void pack_tiles(const pd_dots *job, const char *x, size_t depth, pd_dtype dtype, bool pairs)
{
    const size_t row_floats = job->depth / columns_in_a_vector(pairs) * LANES;
    for (size_t tile = 0; tile < pd_parts(job->rows, DOT_ROWS); tile++) {
        const size_t first = first_row_of(tile, job->rows);
        const size_t rows = first_row_of(tile + 1, job->rows) - first;
        for (size_t r = 0; r < rows; r++) {
            pack_row(x + (first + r) * depth * pd_dtype_size(dtype), depth, dtype, pairs,
                     job->packed + first * row_floats + r * LANES, rows * LANES);
        }
    }
}

KERNEL void pack(const pd_dots *job, const void *x, size_t depth)
{
    if (job->x_dtype == PD_FLOAT32) {
        pack_tiles(job, x, depth, PD_FLOAT32, false);
    } else if (job->x_dtype == PD_BFLOAT16) {
        pack_tiles(job, x, depth, PD_BFLOAT16, false);
    } else {
        pack_tiles(job, x, depth, PD_FLOAT16, false);
    }
}

/* One piece of a tile of x, and the run of weights that passes it. */
typedef struct {
    const float *x;
    size_t vectors;      /* in the piece */
    const char *weights; /* the piece of the first stream's first row */
    size_t length;       /* the rows of each stream that pass */
    size_t apart;        /* the rows from one stream to the next */
    float *out;
    /* Each tile of x fetches its share of the next run: so many bytes for each vector. */
    const char *ahead;
    size_t share;
} dot_run;

/* v_sum_each takes four vectors at a time: those of one row, or of two. */
INLINE void add_to_outputs(vf sums[DOT_ROWS][PD_PANEL], size_t rows, float *out, size_t out_stride,
                           size_t apart)
{
    const size_t outputs = outputs_in_a_tile(rows);
    UNROLL
    for (size_t r = 0; r < rows; r += PD_PANEL / outputs) {
        const vf *last_two = outputs == PD_PANEL ? sums[r] + 2 : sums[r + 1];
        const v_four totals = v_sum_each(sums[r][0], sums[r][1], last_two[0], last_two[1]);
        UNROLL
        for (size_t i = 0; i < PD_PANEL; i++) {
            if (r + i / outputs < rows) {
                out[(r + i / outputs) * out_stride + i % outputs * apart] += totals[i];
            }
        }
    }
}

/* One vector of each row of x and of each row of weights. */
INLINE void dot_step(vf sums[DOT_ROWS][PD_PANEL], const float *x, const char *weights,
                     size_t stride, size_t rows, pd_dtype dtype, bool pairs)
{
    const size_t outputs = outputs_in_a_tile(rows);
    vf held[PD_PANEL];
    UNROLL
    for (size_t o = 0; o < outputs; o++) {
        vf weight = load_columns(weights + o * stride, dtype, pairs);
        IN_REGISTER(weight);
        held[o] = weight;
    }
    UNROLL
    for (size_t r = 0; r < rows; r++) {
        vf input = v_load(x + r * LANES);
        IN_REGISTER(input);
        UNROLL
        for (size_t o = 0; o < outputs; o++) {
            sums[r][o] = add_products(input, held[o], sums[r][o], pairs);
        }
    }
}

INLINE void dot_tiles(const pd_dots *job, const dot_run *run, size_t rows, pd_dtype dtype,
                      bool pairs)
{
    const size_t vector_bytes = columns_in_a_vector(pairs) * pd_dtype_size(dtype);
    const size_t stride = job->stride * run->apart;
    const size_t share = run->share;
    NO_UNROLL
    for (size_t i = 0; i < run->length; i++) {
        const float *x = run->x;
        const char *weights = run->weights + i * job->stride;
        const char *ahead = run->ahead + i * job->stride;
        vf sums[DOT_ROWS][PD_PANEL] = {{{0}}};
        NO_UNROLL
        for (size_t left = run->vectors; left; left--) {
            UNROLL
            for (size_t o = 0; o < outputs_in_a_tile(rows); o++) {
                __builtin_prefetch(ahead + o * stride, 0, 2);
            }
            dot_step(sums, x, weights, stride, rows, dtype, pairs);
            x += rows * LANES;
            weights += vector_bytes;
            ahead += share;
        }
        add_to_outputs(sums, rows, run->out + i, job->out_stride, run->apart);
    }
}

/* Makes the number of rows a constant. */
INLINE void dot_rows(const pd_dots *job, const dot_run *run, size_t rows, pd_dtype dtype,
                     bool pairs)
{
    if (rows == 1) {
        dot_tiles(job, run, 1, dtype, pairs);
    } else if (rows == 2) {
        dot_tiles(job, run, 2, dtype, pairs);
    } else if (rows == 3) {
        dot_tiles(job, run, 3, dtype, pairs);
    } else if (rows == 4) {
        dot_tiles(job, run, 4, dtype, pairs);
    } else if (rows == 5) {
        dot_tiles(job, run, 5, dtype, pairs);
    } else {
        dot_tiles(job, run, DOT_ROWS, dtype, pairs);
    }
}

INLINE void dot_products(const pd_dots *job, pd_dtype dtype, bool pairs)
{
    const size_t vector_bytes = columns_in_a_vector(pairs) * pd_dtype_size(dtype);
    const size_t vectors = job->depth / columns_in_a_vector(pairs);
    const size_t piece = pd_parts(vectors, pd_parts(vectors, PIECE_VECTORS));
    const size_t tiles = pd_parts(job->rows, DOT_ROWS);
    const size_t length = tiles > 1 ? RUN_LENGTH : 1;
    dot_run run = {.apart = job->outputs / outputs_in_a_tile(job->rows),
                   .share = pd_parts(vector_bytes, tiles)};
    for (size_t output = 0; output < run.apart; output += length) {
        const char *weights = job->weights + output * job->stride;
        const char *next =
            output + length < run.apart ? weights + length * job->stride : job->ahead;
        run.length = pd_min_size(length, run.apart - output);
        for (size_t from = 0; from < vectors; from += piece) {
            run.vectors = pd_min_size(piece, vectors - from);
            run.weights = weights + from * vector_bytes;
            run.ahead = from + piece < vectors ? run.weights + piece * vector_bytes : next;
            size_t first = 0;
            for (size_t tile = 0; tile < tiles; tile++) {
                const size_t rows = first_row_of(tile + 1, job->rows) - first;
                run.x = job->packed + (first * vectors + rows * from) * LANES;
                run.out = job->out + first * job->out_stride + output;
                dot_rows(job, &run, rows, dtype, pairs);
                run.ahead += run.vectors * run.share;
                first += rows;
            }
        }
    }
}

KERNEL void dots(const pd_dots *job)
{
    if (job->dtype == PD_FLOAT32) {
        dot_products(job, PD_FLOAT32, false);
    } else if (job->dtype == PD_BFLOAT16) {
        dot_products(job, PD_BFLOAT16, false);
    } else {
        dot_products(job, PD_FLOAT16, false);
    }
}
