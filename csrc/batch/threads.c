#include "batch/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#include "batch/crowding.h"
#include "kernels/float_mode.h"

/* A thread has to be worth waking: this many logits take about 20 microseconds. */
#define WORK_PER_THREAD ((size_t)1 << 17)
/* The same for a model's multiplications, whose team is awake already. */
#define COST_FOR_A_TEAM ((size_t)1 << 18)

/* GOMP_parallel, which the runtimes of LLVM and Intel have too. */
typedef void team_runner(void (*function)(void *), void *argument, unsigned threads,
                         unsigned flags);

/* omp_pause_resource_all. */
typedef int team_ender(int kind);

static _Atomic(team_runner *) shared_runtime;
static _Atomic(team_ender *) gnu_team_ender;
static atomic_int thread_count = 1;
static _Thread_local int team_size;
static bool dynamic_teams;
static _Thread_local bool keeps_whole_team;
static _Thread_local pd_crowding crowding;
static atomic_bool forked;
static _Atomic(const pd_kernels *) current_kernels;

/* Scratch that no thread is using. Taking and returning need no lock, so a fork cannot strand one.
 */
static _Atomic(pd_scratch *) shelf[PD_MAX_THREADS];

static pd_scratch *take_scratch(size_t vocab)
{
    pd_scratch *scratch = NULL;
    for (size_t i = 0; i < PD_MAX_THREADS && !scratch; i++) {
        scratch = atomic_load_explicit(&shelf[i], memory_order_relaxed)
                      ? atomic_exchange(&shelf[i], NULL)
                      : NULL;
    }
    if (!scratch || scratch->vocab < vocab) {
        pd_scratch_free(scratch);
        scratch = pd_scratch_new(vocab);
    }
    if (scratch) {
        scratch->kernels = pd_get_kernels();
    }
    return scratch;
}

static void return_scratch(pd_scratch *scratch)
{
    for (size_t i = 0; i < PD_MAX_THREADS && scratch; i++) {
        pd_scratch *empty = NULL;
        scratch = atomic_compare_exchange_strong(&shelf[i], &empty, scratch) ? NULL : scratch;
    }
    pd_scratch_free(scratch);
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static bool may_shrink(void)
{
    return dynamic_teams && !keeps_whole_team;
}

typedef struct {
    void (*function)(void *);
    void *argument;
    int workers;
    atomic_int started, finished;
    pd_job_times *times;
} team_job;

static void work_if_needed(void *argument)
{
    team_job *job = argument;
    const int rank = atomic_fetch_add(&job->started, 1);
    if (rank >= job->workers) {
        return;
    }
    if (rank == 0) {
        job->times->first_busy = seconds_now();
    }
    job->function(job->argument);
    if (atomic_fetch_add(&job->finished, 1) == 0) {
        job->times->first_idle = seconds_now();
    }
}

/* The whole team, unless cores are crowded: OpenMP ends the threads that a smaller one leaves out,
 * and the next caller, which may be the model, would have to start them again. */
static int size_of_team(int threads)
{
    if (threads == 1 || forked) {
        return 1;
    }
    const int whole_team = team_size > 1 ? team_size : threads;
    return may_shrink() ? pd_uncrowded_size(&crowding, whole_team, seconds_now()) : whole_team;
}

int pd_working_threads(int threads)
{
    const int size = size_of_team(threads);
    return size < threads ? size : threads;
}

/* Returns the job's times, which are only taken for two threads or more. */
static pd_job_times run_team(void (*function)(void *), void *argument, int threads)
{
    pd_job_times times = {.threads = size_of_team(threads)};
    if (times.threads == 1) {
        function(argument);
        return times;
    }
    team_runner *const runtime = shared_runtime;
    team_job job = {
        .function = function, .argument = argument, .workers = threads, .times = &times};
    times.start = seconds_now();
    if (runtime) {
        runtime(work_if_needed, &job, (unsigned)times.threads, 0);
    } else {
#ifdef _OPENMP
#pragma omp parallel num_threads(times.threads)
#endif
        work_if_needed(&job);
    }
    times.end = seconds_now();
    return times;
}

int pd_set_team(int size)
{
    const int before = team_size;
    team_size = size;
    return before;
}

bool pd_keep_whole_team(bool keep)
{
    const bool before = keeps_whole_team;
    keeps_whole_team = keep;
    return before;
}

bool pd_share_threads(void)
{
    void *process = dlopen(NULL, RTLD_NOW);
    void *symbol = process ? dlsym(process, "GOMP_parallel") : NULL;
    if (symbol) {
        shared_runtime = (team_runner *)symbol;
    }
    /* The runtimes of LLVM and Intel, which have this function, would pause every thread's team. */
    if (symbol && !dlsym(process, "__kmpc_fork_call")) {
        gnu_team_ender = (team_ender *)dlsym(process, "omp_pause_resource_all");
    }
    return symbol || pd_has_openmp();
}

void pd_end_team(void)
{
    enum {
        SOFT_PAUSE = 1
    };
    team_ender *const end_team = gnu_team_ender;
    if (end_team && !forked) {
        (void)end_team(SOFT_PAUSE);
    }
}

typedef struct {
    pd_row_task *task;
    void *context;
    size_t end, vocab, chunk;
    atomic_size_t next;
} shared_rows;

static void take_rows(void *argument)
{
    shared_rows *rows = argument;
    const pd_float_mode mode = pd_keep_subnormals();
    pd_scratch *scratch = take_scratch(rows->vocab);
    for (size_t row; (row = atomic_fetch_add(&rows->next, rows->chunk)) < rows->end;) {
        for (size_t end = pd_min_size(row + rows->chunk, rows->end); row < end; row++) {
            rows->task(rows->context, row, scratch);
        }
    }
    return_scratch(scratch);
    pd_restore_float_mode(mode);
}

void pd_run_rows(pd_row_task *task, void *context, size_t first, size_t end, size_t vocab,
                 size_t work)
{
    shared_rows rows = {task, context, end, vocab, WORK_PER_THREAD / 8 / (work + 1) + 1, first};
    const size_t worth = pd_min_size((end - first) * work / WORK_PER_THREAD, end - first);
    run_team(take_rows, &rows, worth < 2 ? 1 : pd_get_threads());
}

/* A thread that gets no memory leaves the tasks to the others. */
static void take_tasks(void *argument)
{
    pd_work *work = argument;
    const pd_float_mode mode = pd_keep_subnormals();
    pd_scratch *scratch = take_scratch(0);
    char *spare =
        scratch ? pd_scratch_spare(scratch, work->scratch_floats * sizeof(float) + 64) : NULL;
    if (spare) {
        work->run(work, scratch->kernels, (float *)(spare + (64 - (uintptr_t)spare % 64)));
    }
    return_scratch(scratch);
    pd_restore_float_mode(mode);
}

/* Whether no thread that has a core of its own waits as long as it works. */
static bool is_balanced(const pd_work *work, size_t threads)
{
    return work->has_equal_tasks && (work->tasks == threads || work->tasks >= 2 * threads);
}

bool pd_run_work(pd_work *work, int threads)
{
    const bool is_small = work->cost < COST_FOR_A_TEAM || work->tasks < 2;
    const pd_job_times times = run_team(take_tasks, work, is_small ? 1 : threads);
    if (may_shrink() && times.threads > 1 && is_balanced(work, (size_t)times.threads)) {
        pd_note_job(&crowding, &times);
    }
    return work->next >= work->tasks;
}

/* GNU OpenMP hangs in a forked child once the parent has used it, whichever library that was for.
 */
static void note_fork(void)
{
    forked = true;
}

/* For a child that imports pydecode after the fork. Linux flags it until it calls exec. */
static bool was_forked(void)
{
    enum {
        FORKED_WITHOUT_EXEC = 0x40,
        FIELDS_BEFORE_FLAGS = 7
    };
    char line[512] = "";
    FILE *file = fopen("/proc/self/stat", "r");
    if (!file) {
        return false;
    }
    const char *field = fread(line, 1, sizeof line - 1, file) ? strrchr(line, ')') : NULL;
    (void)fclose(file);
    for (int i = 0; field && i < FIELDS_BEFORE_FLAGS; i++) {
        field = strchr(field + 1, ' ');
    }
    return field && (strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC);
}

void pd_threads_init(void)
{
    forked = was_forked() || pthread_atfork(NULL, NULL, note_fork) != 0;
    const char *dynamic = getenv("OMP_DYNAMIC");
    dynamic_teams = !dynamic || strcasecmp(dynamic, "false") != 0;
    pd_set_kernels(pd_kernels_available(0));
}

void pd_set_threads(int count)
{
    thread_count = count;
}

int pd_get_threads(void)
{
    return pd_has_openmp() && !forked ? thread_count : 1;
}

bool pd_has_openmp(void)
{
#ifdef _OPENMP
    return true;
#else
    return false;
#endif
}

void pd_set_kernels(const pd_kernels *kernels)
{
    current_kernels = kernels;
}

const pd_kernels *pd_get_kernels(void)
{
    return current_kernels;
}
