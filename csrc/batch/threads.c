#include "batch/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "batch/float_mode.h"

/* A thread has to be worth waking: this many logits take about 20 microseconds. */
#define WORK_PER_THREAD ((size_t)1 << 17)

static atomic_int thread_count = 1;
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

typedef struct {
    pd_row_task *task;
    void *context;
    size_t end, vocab, chunk;
    atomic_size_t next;
} shared_rows;

static void take_rows(shared_rows *rows)
{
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
    if (worth < 2 || pd_get_threads() == 1) {
        take_rows(&rows);
        return;
    }
#ifdef _OPENMP
    /* Always the whole team: OpenMP ends the threads that a smaller one leaves out, and the next
     * caller, which may be the model, would have to start them again. */
#pragma omp parallel num_threads(pd_get_threads())
#endif
    take_rows(&rows);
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
