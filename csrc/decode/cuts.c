#include "decode/cuts.h"

#include "decode/quantile.h"

/* Past this, listing the first ranks costs more than a few passes over the row. */
#define MANY_RANKS ((size_t)1024)

static void cut_below(pd_band *band, size_t collected, uint64_t last)
{
    band->floor = pd_key_value(last);
    pd_band_ban_keys(band, collected, last >> 32 << 32, last - 1);
}

void pd_band_keep_first(pd_band *band, size_t count, bool ties)
{
    count = count > band->keep ? count : band->keep;
    if (count >= band->view->vocab) {
        return;
    }
    if (count > MANY_RANKS && pd_keep_many(band, count, ties)) {
        return;
    }
    size_t collected;
    const uint64_t last = pd_band_key_of_rank(band, count, &collected);
    cut_below(band, ties ? 0 : collected, last);
    if (!ties && band->floor == band->top) { /* the rest of such a tie was not collected */
        pd_view_ban_from(band->view, (size_t)pd_key_token(last) / PD_BLOCK + 1);
    }
}

void pd_band_raise_floor(pd_band *band, double low)
{
    const float floor = pd_band_round(band, low);
    if (low > band->top || (band->keep > 1 && pd_band_count(band, floor) < band->keep)) {
        pd_band_keep_first(band, band->keep, false);
    } else {
        band->floor = floor;
    }
}

void pd_band_keep_mass(pd_band *band, double share)
{
    pd_scratch *scratch = band->view->scratch;
    const double total = pd_band_total(band);
    /* Tokens lighter than this cannot fill what the cut leaves out, however many they are. */
    const double light = (1 - share) * total / (double)band->view->vocab * (1 - 1e-6);
    const size_t count = pd_band_collect(band, pd_band_round(band, pd_band_value_of(band, light)));
    pd_band_weigh(band, count);
    const uint64_t last =
        pd_key_reaching(scratch, scratch->keys, scratch->weights, count, share * total);
    size_t kept = 0;
    for (size_t i = 0; i < count && kept < band->keep; i++) {
        kept += scratch->keys[i] >= last;
    }
    if (kept < band->keep) {
        pd_band_keep_first(band, band->keep, false);
    } else {
        cut_below(band, count, last);
    }
}
