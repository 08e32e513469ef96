#include "decode/race.h"

#include <float.h>

#include "decode/bell.h"
#include "decode/heap.h"

#define LOG2_E 1.4426950408889634
#define LOG2_BLOCK 6

typedef struct {
    pd_runner *heap; /* the worst finisher on top */
    size_t count, places;
    float bar; /* a token whose bound from the kernel is lower cannot get in */
} podium;

static bool beats(const pd_runner *a, const pd_runner *b)
{
    return a->score > b->score || (a->score == b->score && a->token < b->token);
}

static void offer(podium *best, pd_runner runner)
{
    pd_runner *heap = best->heap;
    if (best->count == best->places && !beats(&runner, heap)) {
        return;
    }
    PD_HEAP_OFFER(heap, best->count, best->places, runner, beats);
    if (best->count == best->places) {
        double bar = heap[0].score * LOG2_E;
        best->bar = (float)fmax(bar - PD_BOUND_ERROR - 1e-6 * fabs(bar), -FLT_MAX);
    }
}

static double exponential(uint32_t word)
{
    return -log1p(-pd_unit(word));
}

static double log_weight(const pd_band *band, float value)
{
    return band->bell.total > 0 ? pd_bell_value(band, value) - PD_BELL_TOP
                                : pd_band_log_weight(band, value);
}

/* Bounds on the scores of tokens; or, with no `least` noise, of blocks, given their maxima. */
static void bound_scores(const pd_race *race, const float *values, const uint32_t *words,
                         size_t count, float least, float *out)
{
    pd_curve curve = pd_band_curve(race->band);
    curve.floor = pd_key_value(race->lowest);
    if (race->band->bell.total > 0) {
        pd_bell_apply(race->band, values, count, least == 0, out);
        values = out;
        curve = (pd_curve){PD_BELL_TOP, -FLT_MAX, 1};
    }
    race->band->view->kernels->bounds(values, words, count, curve, least > 0 ? least : 0x1p-33F,
                                      out);
}

typedef struct {
    size_t block;
    const float *values;
    uint32_t words[PD_BLOCK];
    float bounds[PD_BLOCK];
    int luckiest; /* the place of the token that has the block's smallest noise */
} open_block;

static void run_tokens(const pd_race *race, const open_block *open, uint64_t places, podium *best)
{
    for (; places; places &= places - 1) {
        const int place = __builtin_ctzll(places);
        const int32_t token = (int32_t)(open->block * PD_BLOCK) + place;
        const float value = open->values[place];
        const uint64_t key = pd_key(value, token);
        if (open->bounds[place] >= best->bar && key >= race->lowest && key <= race->highest) {
            double noise = exponential(race->band->view->scratch->words[open->block]) / 64 +
                           (place == open->luckiest ? 0 : exponential(open->words[place]));
            const double log_noise = log(noise);
            const double score = log_weight(race->band, value) - log_noise;
            offer(best, (pd_runner){score, log_noise, token, value});
        }
    }
}

static void run_block(const pd_race *race, size_t block, podium *best)
{
    const pd_view *view = race->band->view;
    const pd_kernels *kernels = view->kernels;
    if (pd_key(view->maxima[block], (int32_t)(block * PD_BLOCK)) < race->lowest) {
        return;
    }
    float buffer[PD_BLOCK];
    open_block open;
    open.block = block;
    open.values = pd_view_block(view, block, buffer);
    open.luckiest = (int)(pd_noise_word(race->noise, PD_LANE_PLACE, (uint32_t)block) % PD_BLOCK);
    kernels->words(race->noise, PD_LANE_TOKEN, block * PD_BLOCK, PD_BLOCK, open.words);
    open.words[open.luckiest] = 0;
    const float least = (float)(pd_unit(view->scratch->words[block]) / 64);
    bound_scores(race, open.values, open.words, PD_BLOCK, least, open.bounds);

    uint64_t done = 0;
    if (best->count == 0) { /* the favourite goes first, and sets a bar for the rest */
        done = kernels->at_least(open.bounds, kernels->max(open.bounds, PD_BLOCK));
        run_tokens(race, &open, done, best);
    }
    run_tokens(race, &open, kernels->at_least(open.bounds, best->bar) & ~done, best);
}

pd_race pd_race_start(const pd_band *band, const pd_noise *noise)
{
    const pd_view *view = band->view;
    view->kernels->words(noise, PD_LANE_BLOCK, 0, view->padded_blocks, view->scratch->words);
    return (pd_race){band, noise, pd_key(band->floor, INT32_MAX), UINT64_MAX};
}

size_t pd_race_run(const pd_race *race, pd_runner *best, size_t places)
{
    const pd_view *view = race->band->view;
    const pd_kernels *kernels = view->kernels;
    float *bounds = view->scratch->bounds;
    int32_t *chosen = view->scratch->chosen;
    bound_scores(race, view->maxima, view->scratch->words, view->padded_blocks, 0, bounds);

    /* Blocks open in a few rounds, the most promising first, so that the bar rises early. */
    podium leaders = {.heap = best, .places = places, .bar = -FLT_MAX};
    float high = kernels->max(bounds, view->padded_blocks);
    for (int round = 0; high >= leaders.bar - LOG2_BLOCK; round++) {
        float low =
            fmaxf(round < 4 ? high - (float)(2 + round) : -FLT_MAX, leaders.bar - LOG2_BLOCK);
        size_t count = kernels->select(bounds, view->padded_blocks, low, high, chosen);
        for (size_t i = 0; i < count; i++) {
            pd_view_prefetch(view, (size_t)chosen[pd_min_size(i + 2, count - 1)]);
            if (bounds[chosen[i]] >= leaders.bar - LOG2_BLOCK) {
                run_block(race, (size_t)chosen[i], &leaders);
            }
        }
        high = nextafterf(low, -INFINITY);
    }
    return leaders.count;
}
