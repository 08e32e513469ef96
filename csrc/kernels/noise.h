/* Kernels for the race: Philox words, and what they say about who can win. */
#include <math.h>

/* One counter per 64-bit lane, so that a product needs no shuffle. High halves hold junk, which the
 * multiplication ignores. */
INLINE void philox_round(vq c[4], const vq key[2])
{
    vq first = v_multiply_low(c[0], (vq){0} + PD_PHILOX_M0);
    vq second = v_multiply_low(c[2], (vq){0} + PD_PHILOX_M1);
    c[0] = (second >> 32) ^ (c[1] ^ key[0]);
    c[1] = second;
    c[2] = (first >> 32) ^ (c[3] ^ key[1]);
    c[3] = first;
}

INLINE void store_words(uint32_t *out, const vq c[4])
{
    vq low = (c[0] & 0xFFFFFFFFU) | c[1] << 32;
    vq high = (c[2] & 0xFFFFFFFFU) | c[3] << 32;
    v_store(out, (vf)v_zip_even(low, high));
    v_store(out + LANES, (vf)v_zip_odd(low, high));
}

KERNEL void words(const pd_noise *noise, uint32_t lane, size_t first, size_t count, uint32_t *out)
{
    const vq zero = {0};
    vq keys[PD_PHILOX_ROUNDS][2];
    UNROLL
    for (uint32_t round = 0; round < PD_PHILOX_ROUNDS; round++) {
        keys[round][0] = (vq)((vu){0} + (noise->k[0] + round * PD_PHILOX_W0));
        keys[round][1] = (vq)((vu){0} + (noise->k[1] + round * PD_PHILOX_W1));
    }
    /* Counters are dealt to the lanes so that zipping puts them in order. */
    vq counter = zero;
    for (size_t j = 0; j < WIDE_LANES; j++) {
        counter[j] = j / 2 + j % 2 * (WIDE_LANES / 2);
    }
    counter += first / 4;
    const vq rest[3] = {zero + (noise->first_lane + lane), zero + noise->k[2], zero + noise->k[3]};
    /* Two chains at once hide the latency of the multiplication. */
    for (size_t i = 0; i < count; i += 4 * LANES, counter += LANES) {
        vq a[4] = {counter, rest[0], rest[1], rest[2]};
        vq b[4] = {counter + WIDE_LANES, rest[0], rest[1], rest[2]};
        UNROLL
        for (size_t round = 0; round < PD_PHILOX_ROUNDS; round++) {
            philox_round(a, keys[round]);
            philox_round(b, keys[round]);
        }
        store_words(out + i, a);
        store_words(out + i + 2 * LANES, b);
    }
}

/* Read as an integer, a float is 2^23 * (127 + y), with y at most 0.087 under its log2. So no
 * logarithm is taken, and every other approximation here raises the bound too. */
KERNEL void bounds(const float *values, const uint32_t *noise, size_t count, pd_curve curve,
                   float least, float *out)
{
    const double slope = curve.scale * (LOG2_E * (1 - 1e-6));
    const vf scale = v_all(slope < 1e-30 ? 0 : slope > 1e15 ? 1e15F : (float)slope);
    const vf base = v_all(least);
    for (size_t i = 0; i < count; i += LANES) {
        vf x = v_load(values + i);
        vf unit = __builtin_convertvector((vi)((vu)v_load(noise + i) >> 8), vf);
        vf bits = __builtin_convertvector((vi)v_fma(unit, v_all(0x1p-24F), base), vf);
        vf luck = v_fma(bits, v_all(-0x1p-23F), v_all(127));
        vf bound = v_fma(v_max(x - curve.top, v_all(-1e15F)), scale, luck);
        v_store(out + i, v_choose(x >= curve.floor, bound, v_all(-INFINITY)));
    }
}
