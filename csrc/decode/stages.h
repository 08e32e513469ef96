/* Runs a row's stages in their order. */
#ifndef PD_STAGES_H
#define PD_STAGES_H

#include "decode/band.h"
#include "decode/row.h"

/* A stage's number for pd_settings.order, or -1 if there is none of that name. */
int pd_stage_index(const char *name);
/* Call once the settings' fields and their order are filled. */
void pd_settings_finish(pd_settings *settings);

/* With `lazy`, the band may come back with a deferred cut, and is then good for pd_draw only. */
pd_outcome pd_apply_stages(pd_band *band, const pd_row *row, const pd_noise *noise, bool lazy);

/* How many of a row's first ranks the lazy stages depend on, if they leave at most a cut by rank to
 * the draw. 0 if they depend on more, or do more than choose a token. */
size_t pd_ranks_read(const pd_settings *settings);

#endif
