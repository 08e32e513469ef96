/* Philox4x32-10 (Salmon et al. 2011), and the words of stream version 1 that are built on it. */
#ifndef PD_PHILOX_H
#define PD_PHILOX_H

#include <stdint.h>

#define PD_STREAM_VERSION 1

#define PD_PHILOX_ROUNDS 10
#define PD_PHILOX_M0 0xD2511F53U
#define PD_PHILOX_M1 0xCD9E8D57U
#define PD_PHILOX_W0 0x9E3779B9U
#define PD_PHILOX_W1 0xBB67AE85U

/* All the noise of one draw. */
typedef struct {
    uint32_t k[4];
    uint32_t first_lane; /* added to every lane, so that each beam has noise of its own */
} pd_noise;

enum {
    PD_LANE_BLOCK,
    PD_LANE_PLACE,
    PD_LANE_TOKEN,
    PD_LANE_COIN,
    PD_LANES_PER_BEAM = 256
};

static inline void pd_philox(uint32_t key0, uint32_t key1, uint32_t counter[4])
{
    for (int round = 0; round < PD_PHILOX_ROUNDS; round++) {
        uint64_t first = (uint64_t)PD_PHILOX_M0 * counter[0];
        uint64_t second = (uint64_t)PD_PHILOX_M1 * counter[2];
        counter[0] = (uint32_t)(second >> 32) ^ counter[1] ^ key0;
        counter[1] = (uint32_t)second;
        counter[2] = (uint32_t)(first >> 32) ^ counter[3] ^ key1;
        counter[3] = (uint32_t)first;
        key0 += PD_PHILOX_W0;
        key1 += PD_PHILOX_W1;
    }
}

static inline pd_noise pd_noise_at(uint64_t seed, uint64_t stream, uint64_t step)
{
    pd_noise noise = {
        .k = {(uint32_t)stream, (uint32_t)(stream >> 32), (uint32_t)step, (uint32_t)(step >> 32)}};
    pd_philox((uint32_t)seed, (uint32_t)(seed >> 32), noise.k);
    return noise;
}

static inline uint32_t pd_noise_word(const pd_noise *noise, uint32_t lane, uint32_t index)
{
    uint32_t counter[4] = {index / 4, noise->first_lane + lane, noise->k[2], noise->k[3]};
    pd_philox(noise->k[0], noise->k[1], counter);
    return counter[index % 4];
}

static inline double pd_unit(uint32_t word)
{
    return (word + 0.5) * 0x1p-32;
}

#endif
