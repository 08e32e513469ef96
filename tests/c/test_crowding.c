/* The size of a team on a simulated machine, where other programs hold some of the cores. */
#include <math.h>

#include "batch/crowding.h"
#include "check.h"

/* One thread's time for a job. */
#define JOB 200e-6

/* A thread on a busy core is off it for every second time slice. */
typedef struct {
    int cores, busy_cores;
    double slice;
    double now;
    pd_crowding crowding;
} machine;

/* The speed-up of threads that share the speed of memory. */
static double speed_up(int threads)
{
    return pow(threads, 0.7);
}

/* Runs a job whose last thread is held up by `stall`. Returns the size of its team. */
static int run_job(machine *host, double job, double stall)
{
    const int threads = pd_uncrowded_size(&host->crowding, host->cores, host->now);
    pd_job_times times = {.threads = threads, .start = host->now, .first_busy = host->now};
    times.first_idle = times.start + job / speed_up(threads);
    times.end = times.first_idle + stall;
    const bool on_a_busy_core = threads > host->cores - host->busy_cores;
    const double phase = fmod(times.end, 2 * host->slice);
    if (on_a_busy_core && phase > host->slice) {
        times.end += 2 * host->slice - phase;
    }
    if (threads > 1) {
        pd_note_job(&host->crowding, &times);
    }
    host->now = times.end;
    return threads;
}

/* Runs jobs for so long, and returns their speed as a share of that on the free cores alone. */
static double relative_speed(machine *host, double seconds)
{
    size_t jobs = 0;
    for (const double end = host->now + seconds; host->now < end; jobs++) {
        run_job(host, JOB, 0);
    }
    return (double)jobs * JOB / seconds / speed_up(host->cores - host->busy_cores);
}

static bool a_crowded_team_is_as_fast_as_one_on_the_free_cores(const pd_kernels *kernels)
{
    (void)kernels;
    const int cores_and_busy_cores[][2] = {{2, 1}, {4, 1}, {4, 3}, {16, 1}, {16, 8}};
    const double slices[] = {1.5e-3, 3e-3, 12e-3, 24e-3};
    for (size_t i = 0; i < LENGTH(cores_and_busy_cores); i++) {
        for (size_t j = 0; j < LENGTH(slices); j++) {
            machine host = {.cores = cores_and_busy_cores[i][0],
                            .busy_cores = cores_and_busy_cores[i][1],
                            .slice = slices[j]};
            const double speed = relative_speed(&host, 20);
            CHECK(speed > 0.95, "%g with %d of %d cores busy and slices of %g s", speed,
                  host.busy_cores, host.cores, host.slice);
        }
    }
    return true;
}

static bool the_team_is_whole_soon_after_the_cores_are_free(const pd_kernels *kernels)
{
    (void)kernels;
    machine host = {.cores = 16, .busy_cores = 8, .slice = 3e-3};
    relative_speed(&host, 60);
    CHECK(run_job(&host, JOB, 0) <= 9, "no thread was left out");
    host.busy_cores = 0;
    relative_speed(&host, 2.5);
    CHECK(run_job(&host, JOB, 0) == 16, "%d threads are left out", host.crowding.left_out);
    return true;
}

static bool an_idle_caller_comes_back_to_a_whole_team(const pd_kernels *kernels)
{
    (void)kernels;
    machine host = {.cores = 16, .busy_cores = 15, .slice = 3e-3};
    relative_speed(&host, 60);
    CHECK(run_job(&host, JOB, 0) <= 2, "too few threads were left out");
    host.now += 4;
    CHECK(run_job(&host, JOB, 0) == 16, "%d threads are left out", host.crowding.left_out);
    return true;
}

static bool waits_that_are_no_sign_of_crowding_cost_no_thread(const pd_kernels *kernels)
{
    (void)kernels;
    const struct {
        const char *cause;
        double job, wait;
        size_t period; /* in jobs */
    } cases[] = {
        {"a thread that is woken for each job", JOB, 0.5e-3, 1},
        {"the last task of a long job", 40e-3, 20e-3, 1},
        {"a rare stall, however long", JOB, 1, 500},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        machine host = {.cores = 2, .slice = 3e-3};
        for (size_t job = 0; job < 5000; job++) {
            const double wait = job % cases[i].period == 0 ? cases[i].wait : 0;
            CHECK(run_job(&host, cases[i].job, wait) == 2, "%s", cases[i].cause);
        }
    }
    return true;
}

static bool a_burst_of_stalls_on_many_cores_is_soon_over(const pd_kernels *kernels)
{
    (void)kernels;
    machine host = {.cores = 16, .slice = 3e-3};
    for (int burst = 0; burst < 3; burst++) {
        for (int stall = 0; stall < 8; stall++) {
            run_job(&host, JOB, 20e-3);
        }
        CHECK(run_job(&host, JOB, 0) == 12, "two stalls did not cost a thread each");
        CHECK(host.crowding.pause < 0.15, "a pause of %g s", host.crowding.pause);
        host.now += 60;
        CHECK(run_job(&host, JOB, 0) == 16, "%d threads are left out", host.crowding.left_out);
    }
    return true;
}

static bool a_wait_before_the_first_task_is_a_stall_too(const pd_kernels *kernels)
{
    (void)kernels;
    pd_crowding crowding = {0};
    double now = 0;
    for (int job = 0; job < 4; job++) {
        const pd_job_times times = {.threads = 2,
                                    .start = now,
                                    .first_busy = now + 4e-3,
                                    .first_idle = now + 4e-3 + JOB,
                                    .end = now + 4e-3 + JOB};
        pd_note_job(&crowding, &times);
        now = times.end;
    }
    CHECK(pd_uncrowded_size(&crowding, 2, now) == 1, "after four waits of 4 ms");
    return true;
}

static bool a_team_has_one_thread_at_least(const pd_kernels *kernels)
{
    (void)kernels;
    machine host = {.cores = 8, .busy_cores = 6, .slice = 3e-3};
    relative_speed(&host, 10);
    const int size = pd_uncrowded_size(&host.crowding, 2, host.now);
    CHECK(size == 1, "%d, when the caller asks for fewer than are left out", size);
    return true;
}

const test crowding_tests[] = {
    TEST(a_crowded_team_is_as_fast_as_one_on_the_free_cores),
    TEST(the_team_is_whole_soon_after_the_cores_are_free),
    TEST(an_idle_caller_comes_back_to_a_whole_team),
    TEST(waits_that_are_no_sign_of_crowding_cost_no_thread),
    TEST(a_burst_of_stalls_on_many_cores_is_soon_over),
    TEST(a_wait_before_the_first_task_is_a_stall_too),
    TEST(a_team_has_one_thread_at_least),
    {NULL, NULL},
};
