/* What the jobs of a model's step share.
 *
 * Any number of threads call a job's function at once, each with scratch of its own, and take its
 * tasks from a counter. One task computes all of an output, so the threads cannot change a bit. */
#ifndef PD_WORK_H
#define PD_WORK_H

#include <stdatomic.h>

#include "kernels/kernels.h"

/* The first member of each job. Its planning function fills this in. */
typedef struct pd_work {
    /* `scratch` is aligned to 64 bytes. */
    void (*run)(struct pd_work *work, const pd_kernels *kernels, float *scratch);
    size_t scratch_floats;
    size_t cost; /* in multiplications, or as many as would take as long */
    size_t tasks;
    bool has_equal_tasks; /* which cost about the same */
    atomic_size_t next;
} pd_work;

static inline bool pd_next_task(pd_work *work, size_t *task)
{
    *task = atomic_fetch_add_explicit(&work->next, 1, memory_order_relaxed);
    return *task < work->tasks;
}

/* Rounds values to a dtype, by way of `room` for as many of it. */
static inline void pd_round_through(void *room, pd_dtype dtype, const pd_kernels *kernels,
                                    float *values, size_t count)
{
    kernels->narrow(values, count, dtype, room);
    kernels->widen(room, dtype, count, values);
}

#endif
