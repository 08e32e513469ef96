/* Leaves threads out of a team while other programs hold their cores.
 *
 * A job ends when its last thread does. A thread that shares a core is off it for milliseconds at a
 * time, which is as long as dozens of jobs take, and the whole team waits. The team is then faster
 * without it. Now and then a thread is taken back, to see whether its core is free again.
 *
 * Times are in seconds, on the caller's clock. */
#ifndef PD_CROWDING_H
#define PD_CROWDING_H

/* The state of one caller's teams. It starts as zeros. */
typedef struct {
    int left_out;      /* threads */
    double lost;       /* the time of recent stalls, less what the last thread gained meanwhile */
    double pause;      /* from leaving a thread out to taking it back */
    double retry_at;   /* when the next thread is taken back */
    double trial_ends; /* until then, a thread that was taken back is on trial */
} pd_crowding;

/* A job that a team of two or more ran. Its tasks cost alike, and each thread could have had
 * exactly one, or at least two. */
typedef struct {
    int threads;
    double start, end;
    double first_busy; /* when the first thread began to take tasks */
    double first_idle; /* when the first thread found none left */
} pd_job_times;

/* The size of the next team: from 1 to `wanted`. */
int pd_uncrowded_size(pd_crowding *crowding, int wanted, double now);
void pd_note_job(pd_crowding *crowding, const pd_job_times *job);

#endif
