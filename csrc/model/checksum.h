/* A checksum of a model's weights, at the speed at which memory is read.
 *
 * Each 8 bytes are mixed with a key for their place, and their halves are multiplied. So a change
 * of values, or of their order, keeps the sum with a chance of about 2^-32 at most. It is no
 * defence against a change that is made for that purpose. */
#ifndef PD_CHECKSUM_H
#define PD_CHECKSUM_H

#include "model/work.h"

typedef struct {
    const char *bytes;
    size_t size;
    size_t first_task; /* filled in by the plan */
} pd_memory_range;

typedef struct {
    pd_work work;
    pd_memory_range *ranges;
    size_t count;
    _Atomic(uint64_t) sum; /* the result */
} pd_checksum;

void pd_plan_checksum(pd_checksum *job);

#endif
