#include "decode/band.h"

#include <float.h>

static void share_among_infinite(pd_view *view)
{
    for (size_t block = 0; block < view->blocks; block++) {
        if (view->maxima[block] != INFINITY) {
            view->maxima[block] = -INFINITY;
            continue;
        }
        float *values = pd_view_own(view, block);
        for (size_t i = 0; i < PD_BLOCK; i++) {
            values[i] = values[i] == INFINITY ? 0 : -INFINITY;
        }
        view->maxima[block] = 0;
    }
}

bool pd_band_open(pd_band *band, pd_view *view, size_t keep)
{
    float top = pd_view_top(view);
    if (top == INFINITY) {
        share_among_infinite(view);
        top = 0;
    }
    *band = (pd_band){
        .view = view, .top = top, .floor = -FLT_MAX, .temperature = 1, .keep = keep, .alone = -1};
    return top > -INFINITY;
}

size_t pd_band_count(const pd_band *band, float low)
{
    size_t count = 0;
    pd_walk walk;
    for (pd_walk_start(&walk, band->view, low, INFINITY); pd_walk_next(&walk);) {
        for (size_t i = 0; i < walk.count; i++) {
            count += band->view->kernels->count(walk.blocks[i], PD_BLOCK, low);
        }
    }
    return count;
}

static pd_moments sum_up(const pd_band *band,
                         pd_moments (*kernel)(const float *const *, size_t, pd_curve))
{
    const pd_curve curve = pd_band_curve(band);
    pd_moments sum = {0, 0, 0};
    pd_walk walk;
    for (pd_walk_start(&walk, band->view, band->floor, INFINITY); pd_walk_next(&walk);) {
        pd_moments part = kernel(walk.blocks, walk.count, curve);
        sum.total += part.total;
        sum.weighted += part.weighted;
        sum.count += part.count;
    }
    return sum;
}

pd_moments pd_band_moments(const pd_band *band)
{
    return sum_up(band, band->view->kernels->moments);
}

double pd_band_total(const pd_band *band)
{
    double total = 0;
    pd_walk walk;
    for (pd_walk_start(&walk, band->view, band->floor, INFINITY); pd_walk_next(&walk);) {
        total += band->view->kernels->total(walk.blocks, walk.count, pd_band_curve(band));
    }
    return total;
}

pd_moments pd_band_near_moments(const pd_band *band)
{
    return sum_up(band, band->view->kernels->near_moments);
}

double pd_band_deviation(const pd_band *band)
{
    const pd_moments sums = sum_up(band, band->view->kernels->spread);
    const double count = (double)sums.count;
    return sqrt(fmax(sums.weighted - sums.total * sums.total / count, 0) / count);
}

/* Stops after the tile in which it has enough. */
static size_t collect_some(const pd_band *band, float low, size_t enough)
{
    uint64_t *keys = band->view->scratch->keys;
    size_t count = 0;
    pd_walk walk;
    for (pd_walk_start(&walk, band->view, low, INFINITY); count < enough && pd_walk_next(&walk);) {
        for (size_t i = 0; i < walk.count; i++) {
            const float *values = walk.blocks[i];
            for (uint64_t bits = band->view->kernels->at_least(values, low); bits;
                 bits &= bits - 1) {
                int place = __builtin_ctzll(bits);
                keys[count++] = pd_key(values[place], walk.ids[i] * 64 + place);
            }
        }
    }
    if (count == 0) { /* only when another thread changed the logits since the scan */
        keys[count++] = pd_key(band->top, 0);
    }
    return count;
}

size_t pd_band_collect(const pd_band *band, float low)
{
    return collect_some(band, low, SIZE_MAX);
}

void pd_band_weigh(const pd_band *band, size_t count)
{
    pd_scratch *scratch = band->view->scratch;
    for (size_t first = 0; first < count; first += PD_TILE) {
        const size_t part = pd_min_size(count - first, PD_TILE);
        for (size_t i = 0; i < pd_round_up(part); i++) {
            scratch->tile[i] = i < part ? pd_key_value(scratch->keys[first + i]) : -INFINITY;
        }
        scratch->kernels->weights(scratch->tile, pd_round_up(part), pd_band_curve(band),
                                  scratch->weights + first);
    }
}

static size_t count_blocks(const pd_band *band, float low)
{
    return band->view->kernels->count(band->view->maxima, band->view->padded_blocks, low);
}

/* A value that at least `count` survivors reach, and not many more; or the floor. Each block whose
 * maximum reaches it holds such a token, so while there are blocks enough no token is read. */
static float value_with_enough(const pd_band *band, size_t count)
{
    if (band->view->blocks <= 4) {
        return band->floor;
    }
    size_t (*count_from)(const pd_band *, float) =
        count_blocks(band, band->floor) >= count ? count_blocks : pd_band_count;
    float enough = band->floor;
    float too_few = band->top;
    if (count_from(band, band->top) >= count) {
        return band->top;
    }
    size_t found = count_from(band, enough);
    /* Step down from the top, twice as far each time, until that overshoots; then bisect. */
    double step = 1;
    for (int round = 0; round < 20 && found > count + count / 4 + 2; round++) {
        float guess = (float)fmax(too_few - step, ((double)enough + too_few) / 2);
        size_t reached = count_from(band, guess);
        if (reached >= count) {
            if (guess == enough || (reached == found && count_from == pd_band_count)) {
                return guess; /* a wide tie, most likely, which no more rounds would split */
            }
            enough = guess;
            found = reached;
        } else {
            too_few = guess;
            step *= 2;
        }
    }
    return enough;
}

uint64_t pd_band_key_of_rank(const pd_band *band, size_t count, size_t *collected)
{
    pd_scratch *scratch = band->view->scratch;
    const float low = value_with_enough(band, count);
    /* Tokens that tie at the top are found in the order of their ranks. */
    *collected = collect_some(band, low, low == band->top ? count : SIZE_MAX);
    return pd_key_reaching(scratch, scratch->keys, NULL, *collected, (double)count);
}

size_t pd_band_best(const pd_band *band, size_t count)
{
    uint64_t *keys = band->view->scratch->keys;
    size_t collected;
    const uint64_t last = pd_band_key_of_rank(band, count, &collected);
    size_t kept = 0;
    for (size_t i = 0; i < collected; i++) {
        keys[kept] = keys[i];
        kept += keys[i] >= last;
    }
    pd_keys_sort(keys, kept);
    return pd_min_size(kept, count);
}

void pd_band_ban_keys(pd_band *band, size_t count, uint64_t low, uint64_t high)
{
    const uint64_t *keys = band->view->scratch->keys;
    size_t block = 0;
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++) {
        if (keys[i] >= low && keys[i] <= high) {
            const size_t token = (size_t)pd_key_token(keys[i]);
            if (token / PD_BLOCK != block) {
                pd_view_ban_bits(band->view, block, bits);
                block = token / PD_BLOCK;
                bits = 0;
            }
            bits |= (uint64_t)1 << token % PD_BLOCK;
        }
    }
    pd_view_ban_bits(band->view, block, bits);
}

float pd_band_round(const pd_band *band, double value)
{
    if (!(value > band->floor)) {
        return band->floor;
    }
    if (value >= band->top) {
        return band->top;
    }
    float rounded = (float)value;
    return rounded < value ? nextafterf(rounded, INFINITY) : rounded;
}

bool pd_band_is_bare(const pd_band *band, double low, double high)
{
    return low > band->top ||
           (high <= band->top && pd_band_count(band, pd_band_round(band, low)) ==
                                     pd_band_count(band, pd_band_round(band, high)));
}

/* The float32 sum will do, unless a token lies so near the threshold that its error could matter.
 */
double pd_band_value_with(const pd_band *band, double probability)
{
    const pd_curve curve = pd_band_curve(band);
    if (pd_curve_fits_float(curve)) {
        double total = 0;
        pd_walk walk;
        for (pd_walk_start(&walk, band->view, band->floor, INFINITY); pd_walk_next(&walk);) {
            total += band->view->kernels->mass(walk.blocks, walk.count, curve, INFINITY).total;
        }
        const double low = pd_band_value_of(band, probability * total * (1 - PD_MASS_ERROR));
        const double high = pd_band_value_of(band, probability * total * (1 + PD_MASS_ERROR));
        if (pd_band_is_bare(band, low, high)) {
            return high;
        }
    }
    return pd_band_value_of(band, probability * pd_band_total(band));
}

void pd_band_lower_ceiling(pd_band *band, float high)
{
    const float beyond = nextafterf(high, INFINITY);
    pd_walk walk;
    for (pd_walk_start(&walk, band->view, beyond, INFINITY); pd_walk_next(&walk);) {
        for (size_t i = 0; i < walk.count; i++) {
            const uint64_t bits = band->view->kernels->at_least(walk.blocks[i], beyond);
            pd_view_ban_bits(band->view, (size_t)walk.ids[i], bits);
        }
    }
    band->top = pd_view_top(band->view);
}

void pd_band_set_temperature(pd_band *band, double temperature)
{
    if (temperature > 0) {
        band->temperature = temperature;
        return;
    }
    band->alone = pd_view_first(band->view, band->top);
    band->floor = band->top;
    pd_view_ban_from(band->view, 0);
    pd_view_set(band->view, band->alone, band->top);
}
