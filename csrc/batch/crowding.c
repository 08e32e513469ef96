#include "batch/crowding.h"

#include <math.h>
#include <stdbool.h>

/* Longer than it takes to wake a thread, and shorter than a scheduler's time slice. */
#define SHORTEST_STALL 1e-3
/* A stall counts for a long time slice at most, so that one for another cause is soon forgotten. */
#define LONGEST_STALL 25e-3
/* A thread is left out once this much is lost. */
#define MOST_LOST 12e-3
/* A retry on a core that is still busy loses MOST_LOST again, so the pause doubles each time. */
#define SHORTEST_PAUSE 0.1
#define LONGEST_PAUSE 1.6
/* A retry has failed if a thread is left out again this soon. */
#define TRIAL 0.5

int pd_uncrowded_size(pd_crowding *crowding, int wanted, double now)
{
    while (crowding->left_out > 0 && now >= crowding->retry_at) {
        crowding->left_out--;
        crowding->trial_ends = crowding->retry_at + TRIAL;
        crowding->retry_at += SHORTEST_PAUSE;
    }
    return wanted > crowding->left_out ? wanted - crowding->left_out : 1;
}

/* A team waits to assemble, and for each thread's last task. If all threads have a core, that takes
 * less time than it takes them to use up the tasks. */
static double stall_of(const pd_job_times *job)
{
    const double all_busy = job->first_idle - job->first_busy;
    const double wait = job->end - job->start - all_busy;
    return wait > SHORTEST_STALL && wait > all_busy ? wait : 0;
}

static void leave_a_thread_out(pd_crowding *crowding, double now)
{
    if (now < crowding->trial_ends) {
        crowding->pause = fmin(2 * crowding->pause, LONGEST_PAUSE);
    } else if (crowding->left_out == 0) {
        crowding->pause = SHORTEST_PAUSE;
    }
    crowding->trial_ends = 0;
    crowding->retry_at = now + crowding->pause;
    crowding->left_out++;
    crowding->lost = 0;
}

void pd_note_job(pd_crowding *crowding, const pd_job_times *job)
{
    const double stall = stall_of(job);
    const double work = job->end - job->start - stall;
    /* Half of what perfect scaling would give, since threads share the speed of memory. */
    const double gain_of_last_thread = work / (job->threads - 1) / 2;
    /* One stall says little: a page fault or a short task of another program can cause it. */
    const bool stalls_again = stall > 0 && crowding->lost > 0;
    crowding->lost += fmin(stall, LONGEST_STALL) - gain_of_last_thread;
    crowding->lost = fmax(crowding->lost, 0);
    if (stalls_again && crowding->lost >= MOST_LOST) {
        leave_a_thread_out(crowding, job->end);
    }
}
