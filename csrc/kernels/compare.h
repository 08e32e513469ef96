/* Kernels that compare and count. All are exact, and expect no NaN. */
#include <math.h>

INLINE float largest_lane(vf value)
{
    vf copies[LANES];
    UNROLL
    for (size_t i = 0; i < LANES; i++) {
        copies[i] = value;
    }
    return v_max_each(copies)[0];
}

KERNEL float largest(const float *values, size_t count)
{
    vf best = v_all(-INFINITY);
    for (const float *at = values; at < values + count; at += 4 * LANES) {
        best = v_max(best, v_max(v_max(v_load(at), v_load(at + LANES)),
                                 v_max(v_load(at + 2 * LANES), v_load(at + 3 * LANES))));
    }
    return largest_lane(best);
}

INLINE uint64_t bits_between(const float *block, float low, float high, bool capped)
{
    uint64_t bits = 0;
    UNROLL
    for (size_t i = 0; i < PD_BLOCK; i += LANES) {
        vf x = v_load(block + i);
        /* All ones is a NaN, which is at least nothing. */
        bits |= v_at_least(capped ? (vf)((vi)x | (x > high)) : x, v_all(low)) << i;
    }
    return bits;
}

KERNEL uint64_t at_least(const float *block, float low)
{
    return bits_between(block, low, INFINITY, false);
}

KERNEL size_t count_at_least(const float *values, size_t count, float low)
{
    vi found = {0};
    for (const float *at = values; at < values + count; at += 4 * LANES) {
        found -= (v_load(at) >= low) + (v_load(at + LANES) >= low) +
                 (v_load(at + 2 * LANES) >= low) + (v_load(at + 3 * LANES) >= low);
    }
    int32_t total = 0;
    for (size_t i = 0; i < LANES; i++) {
        total += found[i];
    }
    return (size_t)total;
}

KERNEL size_t select_between(const float *values, size_t count, float low, float high, int32_t *out)
{
    size_t found = 0;
    for (size_t first = 0; first < count; first += PD_BLOCK) {
        uint64_t bits = high == INFINITY ? bits_between(values + first, low, high, false)
                                         : bits_between(values + first, low, high, true);
        if (bits == UINT64_MAX) {
            for (size_t i = 0; i < PD_BLOCK; i++) {
                out[found++] = (int32_t)(first + i);
            }
            continue;
        }
        for (; bits; bits &= bits - 1) {
            out[found++] = (int32_t)first + __builtin_ctzll(bits);
        }
    }
    return found;
}
