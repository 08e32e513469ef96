#include "decode/race.h"

#include <float.h>

#include "decode/bell.h"
#include "decode/heap.h"

#define LOG2_BLOCK 6
/* No weight is above 1, and no noise is near e^-1000. */
#define UNREACHABLE_SCORE 1000

typedef struct {
    pd_runner *heap; /* the worst finisher on top */
    size_t count, places;
    float bar; /* a token whose bound from the kernel is lower cannot get in */
} podium;

static bool beats(const pd_runner *a, const pd_runner *b)
{
    return a->score > b->score || (a->score == b->score && a->token < b->token);
}

static float bar_of(double score)
{
    const double bar = score * LOG2_E;
    return (float)fmax(bar - PD_BOUND_ERROR - 1e-6 * fabs(bar), -FLT_MAX);
}

static void offer(podium *best, pd_runner runner)
{
    pd_runner *heap = best->heap;
    if (best->count == best->places && !beats(&runner, heap)) {
        return;
    }
    PD_HEAP_OFFER(heap, best->count, best->places, runner, beats);
    if (best->count == best->places) {
        const float bar = bar_of(heap[0].score);
        best->bar = bar > best->bar ? bar : best->bar;
    }
}

static double exponential(uint32_t word)
{
    return -log1p(-pd_unit(word));
}

/* A float's bits, read as an integer, give its log2 to within 0.087, and never too high. */
static double log2_below(float value)
{
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits * 0x1p-23 - 127;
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
    float least;  /* at most the block's smallest noise */
    int luckiest; /* the place of the token that has it */
} open_block;

static void run_token(const pd_race *race, const open_block *open, int place, uint32_t word,
                      podium *best)
{
    const int32_t token = (int32_t)(open->block * PD_BLOCK) + place;
    const float value = open->values[place];
    const uint64_t key = pd_key(value, token);
    if (key >= race->lowest && key <= race->highest) {
        const double log_noise =
            log(exponential(race->band->view->scratch->words[open->block]) / 64 +
                (place == open->luckiest ? 0 : exponential(word)));
        offer(best,
              (pd_runner){log_weight(race->band, value) - log_noise, log_noise, token, value});
    }
}

/* With noise for all 64 tokens at once. */
static void run_many(const pd_race *race, const open_block *open, podium *best)
{
    const pd_kernels *kernels = race->band->view->kernels;
    uint32_t words[PD_BLOCK];
    float bounds[PD_BLOCK];
    kernels->words(race->noise, PD_LANE_TOKEN, open->block * PD_BLOCK, PD_BLOCK, words);
    words[open->luckiest] = 0;
    bound_scores(race, open->values, words, PD_BLOCK, open->least, bounds);
    /* The favourite goes first, and sets a bar for the rest. */
    uint64_t done = 0;
    for (int turn = best->count > 0; turn < 2; turn++) {
        const float low = turn == 0 ? kernels->max(bounds, PD_BLOCK) : best->bar;
        for (uint64_t left = kernels->at_least(bounds, low) & ~done; left; left &= left - 1) {
            const int place = __builtin_ctzll(left);
            done |= (uint64_t)1 << place;
            if (bounds[place] >= best->bar) {
                run_token(race, open, place, words[place], best);
            }
        }
    }
}

/* Mostly only a block's best token could reach the bar even with the block's best luck. Then the
 * noise of that one is enough, and it is usually out before any logarithm is taken. */
static bool run_one(const pd_race *race, const open_block *open, podium *best)
{
    const pd_band *band = race->band;
    if (band->bell.total > 0 || best->bar == -FLT_MAX) {
        return false;
    }
    const double needed = (best->bar + log2_below(open->least)) / LOG2_E * band->temperature;
    const double low = band->top + needed - 1e-6 * (fabs(needed) + fabsf(band->top));
    if (!(fabs(low) < FLT_MAX && fabs(low) > FLT_MIN)) {
        return false;
    }
    const uint64_t places = band->view->kernels->at_least(open->values, (float)low);
    if (places & (places - 1)) {
        return false;
    }
    if (places) {
        const int place = __builtin_ctzll(places);
        const uint32_t word = pd_noise_word(race->noise, PD_LANE_TOKEN,
                                            (uint32_t)(open->block * PD_BLOCK) + (uint32_t)place);
        const float noise = open->least + (place == open->luckiest ? 0 : (float)pd_unit(word));
        if (pd_band_log_weight(band, open->values[place]) * LOG2_E - log2_below(noise) >=
            best->bar) {
            run_token(race, open, place, word, best);
        }
    }
    return true;
}

static void run_block(const pd_race *race, size_t block, podium *best)
{
    const pd_view *view = race->band->view;
    if (pd_key(view->maxima[block], (int32_t)(block * PD_BLOCK)) < race->lowest) {
        return;
    }
    float buffer[PD_BLOCK];
    const open_block open = {
        .block = block,
        .values = pd_view_block(view, block, buffer),
        .least = (float)(pd_unit(view->scratch->words[block]) / 64),
        .luckiest = (int)(pd_noise_word(race->noise, PD_LANE_PLACE, (uint32_t)block) % PD_BLOCK)};
    if (!run_one(race, &open, best)) {
        run_many(race, &open, best);
    }
}

pd_race pd_race_start(const pd_band *band, const pd_noise *noise)
{
    const pd_view *view = band->view;
    view->kernels->words(noise, PD_LANE_BLOCK, 0, view->padded_blocks, view->scratch->words);
    return (pd_race){band, noise, pd_key(band->floor, INT32_MAX), UINT64_MAX, -FLT_MAX};
}

void pd_race_require(pd_race *race, double score)
{
    race->bar = bar_of(score > UNREACHABLE_SCORE ? UNREACHABLE_SCORE : score);
}

size_t pd_race_run(const pd_race *race, pd_runner *best, size_t places)
{
    const pd_view *view = race->band->view;
    const pd_kernels *kernels = view->kernels;
    float *bounds = view->scratch->bounds;
    int32_t *chosen = view->scratch->chosen;
    bound_scores(race, view->maxima, view->scratch->words, view->padded_blocks, 0, bounds);

    /* Blocks open in a few rounds, the most promising first, so that the bar rises early. */
    podium leaders = {.heap = best, .places = places, .bar = race->bar};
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
