#include "model/checksum.h"

#include <string.h>

#include "decode/row.h"

#define BLOCK_BYTES ((size_t)1 << 18)
#define KEY_STEP UINT64_C(0x9E3779B97F4A7C15)

static uint64_t sum_of_block(const char *bytes, size_t size, uint64_t key)
{
    uint64_t sum = 0;
    const size_t words = size / sizeof(uint64_t);
    for (size_t i = 0; i < words; i++) {
        uint64_t word;
        memcpy(&word, bytes + i * sizeof word, sizeof word);
        word ^= key;
        sum += (word & UINT32_MAX) * (word >> 32);
        key += KEY_STEP;
    }
    uint64_t rest = 0;
    memcpy(&rest, bytes + words * sizeof rest, size % sizeof rest);
    return pd_hash_add(pd_hash_add(0, sum), rest);
}

static void run_checksum(pd_work *work, const pd_kernels *kernels, float *scratch)
{
    (void)kernels;
    (void)scratch;
    pd_checksum *job = (pd_checksum *)work;
    const pd_memory_range *range = job->ranges;
    const pd_memory_range *last = job->ranges + job->count - 1;
    for (size_t task; pd_next_task(work, &task);) {
        while (range < last && range[1].first_task <= task) {
            range++;
        }
        const size_t start = (task - range->first_task) * BLOCK_BYTES;
        const size_t size = pd_min_size(range->size - start, BLOCK_BYTES);
        const uint64_t key = pd_hash_add(0, task);
        atomic_fetch_add(&job->sum, sum_of_block(range->bytes + start, size, key) ^ key);
    }
}

void pd_plan_checksum(pd_checksum *job)
{
    job->work = (pd_work){.run = run_checksum};
    job->sum = 0;
    for (size_t i = 0; i < job->count; i++) {
        job->ranges[i].first_task = job->work.tasks;
        job->work.tasks += (job->ranges[i].size + BLOCK_BYTES - 1) / BLOCK_BYTES;
        job->work.cost += job->ranges[i].size;
    }
}
