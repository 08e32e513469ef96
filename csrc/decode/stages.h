/* The stages that narrow or reshape a row's distribution, and the order they run in. */
#ifndef PD_STAGES_H
#define PD_STAGES_H

#include "decode/band.h"
#include "decode/settings.h"

/* What a stage may know besides the band. */
typedef struct {
    const pd_settings *settings;
    const pd_noise *noise;
    /* Only one token is wanted, and no later stage depends on what this one removes. */
    bool may_defer;
} pd_context;

/* A stage's number for pd_settings.order, or -1 if there is none of that name. */
int pd_stage_index(const char *name);

/* With `lazy`, the band may come back with a deferred cut, and is then good for pd_draw only. */
void pd_apply_stages(pd_band *band, const pd_settings *settings, const pd_noise *noise, bool lazy);

#endif
