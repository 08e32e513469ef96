#include "decode/lazy.h"

#include "decode/cuts.h"
#include "decode/typical.h"

typedef enum {
    KEPT,
    CUT,
    TOO_CLOSE
} verdict;

/* What is known of the band's total mass, which is worked out only as far as a verdict needs. */
typedef struct {
    const pd_view *view;
    pd_curve curve;
    pd_mass (*kernel)(const float *const *blocks, size_t count, pd_curve curve, float pivot);
    double roughness;  /* of the kernel's weights, which are the ones that all sums here hold */
    float summed_from; /* the blocks whose maximum is at least this are in `summed` */
    double summed;
    double least, most;
} total_mass;

/* Sums the blocks with a maximum in [low, high]. `above` is the mass ranked above the key. */
static pd_mass sum_blocks(const total_mass *total, float low, float high, uint64_t key)
{
    const float value = pd_key_value(key);
    const int32_t own_block = pd_key_token(key) / 64;
    pd_mass sum = {0, 0};
    pd_walk walk;
    for (pd_walk_start(&walk, total->view, low, high); pd_walk_next(&walk);) {
        /* In earlier blocks an equal value ranks higher. */
        size_t split = 0;
        while (split < walk.count && walk.ids[split] < own_block) {
            split++;
        }
        pd_mass early = {0, 0};
        pd_mass late = {0, 0};
        if (split > 0) {
            early = total->kernel(walk.blocks, split, total->curve, value);
        }
        if (split < walk.count) {
            late = total->kernel(walk.blocks + split, walk.count - split, total->curve,
                                 nextafterf(value, INFINITY));
        }
        sum.total += early.total + late.total;
        sum.above += early.above + late.above;
    }
    return sum;
}

static double ties_earlier_in_block(const total_mass *total, pd_runner runner)
{
    float buffer[PD_BLOCK];
    const float *values = pd_view_block(total->view, (size_t)runner.token / PD_BLOCK, buffer);
    const uint64_t earlier = ((uint64_t)1 << runner.token % 64) - 1;
    const pd_kernels *kernels = total->view->kernels;
    const uint64_t ties = earlier & kernels->at_least(values, runner.value) &
                          ~kernels->at_least(values, nextafterf(runner.value, INFINITY));
    if (!ties) {
        return 0;
    }
    const float *tied = buffer;
    kernels->load(values, PD_FLOAT32, ties, buffer);
    return total->kernel(&tied, 1, total->curve, INFINITY).total;
}

/* A block that was not summed weighs at least as much as its maximum, and at most 64 times that. */
static void bound_the_rest(total_mass *total)
{
    const pd_view *view = total->view;
    pd_mass maxima = {0, 0};
    for (size_t first = 0;
         first < view->padded_blocks && total->summed_from > total->curve.floor;) {
        const float *blocks[PD_TILE_BLOCKS];
        size_t count = 0;
        for (; count < PD_TILE_BLOCKS && first < view->padded_blocks; first += PD_BLOCK) {
            blocks[count++] = view->maxima + first;
        }
        pd_mass part = total->kernel(blocks, count, total->curve, total->summed_from);
        maxima.total += part.total;
        maxima.above += part.above;
    }
    const double rest = maxima.total - maxima.above;
    const double error = 2 * PD_MASS_ERROR * maxima.total;
    total->least = total->summed * (1 - PD_MASS_ERROR) + fmax(rest - error, 0);
    total->most = total->summed * (1 + PD_MASS_ERROR) + 64 * (rest + error);
}

static verdict judge_by_rank(total_mass *total, pd_runner runner, double share)
{
    const pd_curve curve = total->curve;
    const uint64_t key = pd_key(runner.value, runner.token);
    const pd_mass head = sum_blocks(total, runner.value, INFINITY, key);
    const double above = head.above + ties_earlier_in_block(total, runner);
    /* Rough weights move the odds of the mass above against the rest by their roughness at most. */
    const double surely_under = share / (share + (1 - share) * total->roughness);
    const double surely_over = share / (share + (1 - share) / total->roughness);
    if (above * (1 + PD_MASS_ERROR) < surely_under * head.total * (1 - PD_MASS_ERROR)) {
        return KEPT;
    }
    if (runner.value < total->summed_from) {
        total->summed_from = runner.value;
        total->summed = head.total;
        bound_the_rest(total);
    }
    for (int round = 0;; round++) {
        if (above * (1 + PD_MASS_ERROR) < surely_under * total->least) {
            return KEPT;
        }
        if (above * (1 - PD_MASS_ERROR) > surely_over * total->most) {
            return CUT;
        }
        if (total->summed_from <= curve.floor) {
            return TOO_CLOSE;
        }
        const float high = nextafterf(total->summed_from, -INFINITY);
        const float low =
            round < 2 ? fmaxf((float)(high - 3.5 / curve.scale), curve.floor) : curve.floor;
        total->summed += sum_blocks(total, low, high, key).total;
        total->summed_from = low;
        bound_the_rest(total);
    }
}

/* The share of the mass that the values in a range hold. */
static double share_of(const pd_band *band, pd_range range)
{
    pd_curve curve = band->deferred.curve;
    curve.floor = range.low;
    double mass = 0;
    pd_walk walk;
    for (pd_walk_start(&walk, band->view, range.low, INFINITY);
         range.low <= range.high && pd_walk_next(&walk);) {
        const pd_mass part = band->view->kernels->mass(walk.blocks, walk.count, curve,
                                                       nextafterf(range.high, INFINITY));
        mass += part.total - part.above;
    }
    return mass / band->deferred.moments.total;
}

/* The runner stands if the tokens that are nearer to the mean hold less than the share. If it is
 * out, only those that may be nearer go on. The mean is known only nearly, which blurs the end of
 * their range that is across it from the runner. */
static verdict judge_by_typicality(pd_race *race, pd_runner runner)
{
    const pd_deferred *cut = &race->band->deferred;
    const double distance = pd_typical_distance(cut, runner.value);
    const double blur = 2 * pd_mean_error(cut->moments);
    if (distance <= blur) {
        return TOO_CLOSE;
    }
    pd_range wide = pd_typical_range(cut, distance + blur);
    pd_range narrow = pd_typical_range(cut, distance - blur);
    /* Values that differ can still round to one distance. */
    const pd_range own = pd_typical_range(cut, distance - 1e-12 * (1 + distance));
    if (pd_typical_excess(cut, runner.value) > 0) {
        wide.high = nextafterf(runner.value, -INFINITY);
        narrow.high = own.high;
    } else {
        wide.low = nextafterf(runner.value, INFINITY);
        narrow.low = own.low;
    }
    race->lowest = pd_key(fmaxf(wide.low, pd_key_value(race->lowest)), INT32_MAX);
    race->highest = pd_key(fminf(wide.high, pd_key_value(race->highest)), 0);
    if (share_of(race->band, wide) < cut->share - 4 * PD_MASS_ERROR) {
        return KEPT;
    }
    return share_of(race->band, narrow) > cut->share + 4 * PD_MASS_ERROR ? CUT : TOO_CLOSE;
}

/* Makes the deferred cut as its stage would have, under whatever floor later stages set. */
static void cut_exactly(pd_band *band)
{
    if (band->deferred.kind == PD_BY_TYPICALITY) {
        pd_keep_typical(band, band->deferred);
        return;
    }
    pd_band earlier = pd_band_before_deferred(band);
    pd_band_keep_mass(&earlier, band->deferred.share);
    band->floor = fmaxf(band->floor, earlier.floor);
}

pd_runner pd_race_deferred(pd_band *band, const pd_noise *noise)
{
    const pd_view *view = band->view;
    const pd_curve curve = band->deferred.curve;
    total_mass rough = {view, curve, view->kernels->rough_mass, PD_ROUGHNESS,
                        .summed_from = INFINITY};
    total_mass fine = {view, curve, view->kernels->mass, 1, .summed_from = INFINITY};
    pd_race race = pd_race_start(band, noise);
    pd_runner winner = {0};
    verdict found = CUT;
    while (found == CUT && pd_race_run(&race, &winner, 1)) {
        if (band->deferred.kind == PD_BY_RANK) {
            found = judge_by_rank(&rough, winner, band->deferred.share);
            found = found == TOO_CLOSE ? judge_by_rank(&fine, winner, band->deferred.share) : found;
            race.lowest = pd_key(winner.value, winner.token) + 1;
        } else {
            /* A later temperature could leave every token that is still in too far below the top
             * for its noise to count. */
            const bool distant = -pd_band_log_weight(band, winner.value) > 100;
            found = distant ? TOO_CLOSE : judge_by_typicality(&race, winner);
        }
    }
    if (found != KEPT) {
        cut_exactly(band);
        race = pd_race_start(band, noise);
        pd_race_run(&race, &winner, 1);
    }
    return winner;
}
