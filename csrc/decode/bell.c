#include "decode/bell.h"

static double height_at(double distance)
{
    const double u = fabs(distance) / 0.3;
    return PD_BELL_TOP - 10 * u * u / (1 + u);
}

double pd_bell_value(const pd_band *band, float value)
{
    return height_at(exp(pd_band_log_weight(band, value)) / band->bell.total - band->bell.peak);
}

void pd_bell_apply(const pd_band *band, const float *values, size_t count, bool upper, float *out)
{
    for (size_t first = 0; first < count; first += PD_BLOCK) {
        double weights[PD_BLOCK];
        band->view->kernels->weights(values + first, PD_BLOCK, pd_band_curve(band), weights);
        for (size_t i = 0; i < PD_BLOCK; i++) {
            const double distance = weights[i] / band->bell.total - band->bell.peak;
            const float height = (float)height_at(upper && distance > 0 ? 0 : distance);
            out[first + i] = values[first + i] >= band->floor ? height : -INFINITY;
        }
    }
}

void pd_bell_settle(pd_band *band)
{
    pd_view *view = band->view;
    if (band->bell.total == 0) {
        return;
    }
    for (size_t block = 0; block < view->blocks; block++) {
        if (view->maxima[block] < band->floor) {
            view->maxima[block] = -INFINITY;
        } else {
            float *values = pd_view_own(view, block);
            pd_bell_apply(band, values, PD_BLOCK, false, values);
            pd_view_refresh(view, block);
        }
    }
    (void)pd_band_open(band, view, band->keep);
}
