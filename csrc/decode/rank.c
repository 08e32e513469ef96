#include "decode/rank.h"

#include <stdlib.h>

enum {
    MAX_BUCKET_BITS = 10
};

static int bit_length(uint64_t value)
{
    return 64 - __builtin_clzll(value | 1);
}

/* A radix selection: weigh the keys by their leading digits, and go on with only the bucket that
 * holds the answer. Each round spreads the buckets over the range that is left. */
uint64_t pd_key_reaching(pd_scratch *scratch, const uint64_t *keys, const double *weights,
                         size_t count, double target)
{
    int32_t *undecided = scratch->undecided;
    uint64_t low = UINT64_MAX;
    uint64_t high = 0;
    for (size_t i = 0; i < count; i++) {
        undecided[i] = (int32_t)i;
        low = keys[i] < low ? keys[i] : low;
        high = keys[i] > high ? keys[i] : high;
    }
    while (low < high && target > 0) {
        int bits = bit_length(count) < MAX_BUCKET_BITS ? bit_length(count) : MAX_BUCKET_BITS;
        int shift = bit_length(high - low) > bits ? bit_length(high - low) - bits : 0;
        size_t bucket = (size_t)((high - low) >> shift);
        double sums[1 << MAX_BUCKET_BITS];
        memset(sums, 0, (bucket + 1) * sizeof *sums);
        for (size_t i = 0; i < count; i++) {
            sums[(keys[undecided[i]] - low) >> shift] += weights ? weights[undecided[i]] : 1;
        }
        /* This stops at a bucket with weight, or at the lowest: never at an empty one. */
        for (; bucket > 0 && sums[bucket] < target; bucket--) {
            target -= sums[bucket];
        }
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            undecided[kept] = undecided[i];
            kept += (keys[undecided[i]] - low) >> shift == bucket;
        }
        count = kept;
        low = high = keys[undecided[0]];
        for (size_t i = 1; i < count; i++) {
            uint64_t key = keys[undecided[i]];
            low = key < low ? key : low;
            high = key > high ? key : high;
        }
    }
    return high;
}

static int descending(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a < b) - (a > b);
}

void pd_keys_sort(uint64_t *keys, size_t count)
{
    qsort(keys, count, sizeof *keys, descending);
}
