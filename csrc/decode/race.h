/* The draw. Each token has noise E ~ Exp(1), and the smallest E / p wins.
 *
 * The stream gives each block's smallest noise first. With the block's maximum, that bounds the
 * best that any of its tokens can do, so only the few blocks that can beat the leader are opened.
 */
#ifndef PD_RACE_H
#define PD_RACE_H

#include "decode/band.h"

typedef struct {
    double score; /* ln(weight / E): the highest wins, and the lowest id on a tie */
    double log_noise;
    int32_t token;
    float value;
} pd_runner;

typedef struct {
    const pd_band *band;
    const pd_noise *noise;
    /* Only survivors with a key in this range take part. Narrow it to race again. */
    uint64_t lowest, highest;
    float bar; /* from pd_race_require */
} pd_race;

pd_race pd_race_start(const pd_band *band, const pd_noise *noise);

/* Lets the race leave out the tokens that score lower than this. It may still give some of them. */
void pd_race_require(pd_race *race, double score);

/* Writes the first `places` finishers, in no order, and returns how many there were. */
size_t pd_race_run(const pd_race *race, pd_runner *best, size_t places);

/* The winner of a new race on a band that has a survivor. */
static inline pd_runner pd_race_winner(const pd_band *band, const pd_noise *noise)
{
    pd_race race = pd_race_start(band, noise);
    pd_runner winner = {0};
    pd_race_run(&race, &winner, 1);
    return winner;
}

#endif
