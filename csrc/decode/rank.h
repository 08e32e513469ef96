/* Tokens rank by value, descending, and then by id. A key holds both: a larger key ranks higher. */
#ifndef PD_RANK_H
#define PD_RANK_H

#include <string.h>

#include "decode/scratch.h"

static inline uint64_t pd_key(float value, int32_t token)
{
    value += 0.0F; /* -0 ties with 0 */
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits ^= bits >> 31 ? 0xFFFFFFFFU : 0x80000000U;
    return (uint64_t)bits << 32 | (uint32_t)~token;
}

static inline float pd_key_value(uint64_t key)
{
    uint32_t bits = (uint32_t)(key >> 32);
    bits ^= bits >> 31 ? 0x80000000U : 0xFFFFFFFFU;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int32_t pd_key_token(uint64_t key)
{
    return (int32_t)~(uint32_t)key;
}

/* Going down from the largest key, the one at which the weights first add up to `target`; the
 * smallest if they never do. With NULL weights each key weighs 1. Linear time; count > 0. */
uint64_t pd_key_reaching(pd_scratch *scratch, const uint64_t *keys, const double *weights,
                         size_t count, double target);

/* Largest first. */
void pd_keys_sort(uint64_t *keys, size_t count);

#endif
