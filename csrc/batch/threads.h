/* Runs one function over many rows, on as many threads as the work is worth. */
#ifndef PD_THREADS_H
#define PD_THREADS_H

#include "decode/scratch.h"
#include "model/work.h"

#define PD_MAX_THREADS 1024

/* `scratch` fits the vocabulary, or is NULL because memory ran out. */
typedef void pd_row_task(void *context, size_t row, pd_scratch *scratch);

/* Runs rows [first, end), each of which costs `work`; with 0, all on the calling thread. Safe from
 * several threads at once, and from inside a task. */
void pd_run_rows(pd_row_task *task, void *context, size_t first, size_t end, size_t vocab,
                 size_t work);

/* Runs a job of a model's step on a team of this size, or a smaller one while other programs crowd
 * the cores. False if memory ran out. */
bool pd_run_work(pd_work *work, int threads);
/* How many of these threads a job would get just now. Plan for that many: with one task for each of
 * the whole team, a smaller team would need two rounds. */
int pd_working_threads(int threads);

/* From now on, use the OpenMP runtime that another library has made global, if there is one. A
 * wheel brings its own, whose idle threads would spin on the cores that the other's need. Returns
 * whether there is any runtime. */
bool pd_share_threads(void);
/* Ends the idle threads of the calling thread's team, which its next job starts again. While GNU
 * OpenMP has more threads than cores, idle or not, all teams sleep between jobs in place of
 * spinning.
 */
void pd_end_team(void);

/* Call once, before anything else here. */
void pd_threads_init(void);
void pd_set_threads(int count);
/* 1 without OpenMP, and in a forked child. */
int pd_get_threads(void);
bool pd_has_openmp(void);
/* Makes each team that the calling thread starts this large, if that is 2 or more. No more of its
 * threads work than were asked for. Returns the size that was set before, at first 0. */
int pd_set_team(int size);
/* Stops the calling thread's teams from shrinking while cores are crowded, as OMP_DYNAMIC=false
 * does for all. Returns the choice that was made before, at first false. */
bool pd_keep_whole_team(bool keep);

void pd_set_kernels(const pd_kernels *kernels);
const pd_kernels *pd_get_kernels(void);

#endif
