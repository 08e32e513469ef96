#include "decode/stages.h"

#include "decode/filters.h"

/* Which survivors a stage's effect depends on. A cut can be deferred past one that cannot see it.
 */
enum {
    SEES_NONE,
    SEES_TOP,
    SEES_ALL
};

static const struct {
    const char *name;
    pd_stage *apply;
    int sees;
} stages[] = {
    {"temperature", pd_temperature, SEES_NONE},
    {"top_n_sigma", pd_top_n_sigma, SEES_ALL},
    {"top_h", pd_top_h, SEES_ALL},
    {"top_k", pd_top_k, SEES_ALL},
    {"top_p", pd_top_p, SEES_ALL},
    {"min_p", pd_min_p, SEES_TOP},
    {"typical_p", pd_typical_p, SEES_ALL},
    {"epsilon_cutoff", pd_epsilon_cutoff, SEES_ALL},
    {"eta_cutoff", pd_eta_cutoff, SEES_ALL},
    {"p_less", pd_p_less, SEES_ALL},
    {"xtc", pd_xtc, SEES_ALL},
    {"mirostat", pd_mirostat, SEES_ALL},
    {"adaptive_p", pd_adaptive_p, SEES_ALL},
    {"user", pd_user_stage, SEES_ALL},
};

int pd_stage_index(const char *name)
{
    for (size_t i = 0; i < sizeof stages / sizeof *stages; i++) {
        if (strcmp(stages[i].name, name) == 0) {
            return (int)i;
        }
    }
    return -1;
}

void pd_settings_finish(pd_settings *settings)
{
    const size_t count = settings->stage_count;
    settings->carries_state =
        settings->mirostat || (count && settings->order[count - 1] == pd_stage_index("adaptive_p"));
    pd_settings_find_largest_token(settings);
}

static int sight_after(const pd_settings *settings, size_t place)
{
    int widest = SEES_NONE;
    for (size_t i = place + 1; i < settings->stage_count; i++) {
        int sees = stages[settings->order[i]].sees;
        if (stages[settings->order[i]].apply == pd_temperature) {
            sees = settings->dynatemp_range > 0 ? SEES_ALL
                   : settings->temperature == 0 ? SEES_TOP
                                                : sees;
        }
        widest = sees > widest ? sees : widest;
    }
    return widest;
}

size_t pd_ranks_read(const pd_settings *settings)
{
    const size_t keep = settings->min_tokens_to_keep;
    if (settings->call || settings->carries_state) {
        return 0;
    }
    for (size_t i = 0; i < settings->stage_count; i++) {
        pd_stage *apply = stages[settings->order[i]].apply;
        const bool is_fixed = apply == pd_temperature && settings->dynatemp_range == 0;
        if (apply == pd_top_k) {
            return pd_max_size(settings->top_k, keep);
        }
        if (is_fixed && settings->temperature == 0) {
            break;
        }
        const bool is_safe =
            is_fixed ? pd_curve_fits_float((pd_curve){.scale = 1 / settings->temperature})
            : apply == pd_top_p ? keep == 1 && sight_after(settings, i) <= SEES_TOP
                                : apply == pd_min_p;
        if (!is_safe) {
            return 0;
        }
    }
    return keep;
}

pd_outcome pd_apply_stages(pd_band *band, const pd_row *row, const pd_noise *noise, bool lazy)
{
    const pd_settings *settings = row->settings;
    for (size_t i = 0; i < settings->stage_count; i++) {
        pd_stage *apply = stages[settings->order[i]].apply;
        const int later = lazy && band->keep == 1 ? sight_after(settings, i) : SEES_ALL;
        const pd_context context = {settings, row, noise, i, later <= SEES_TOP, later == SEES_NONE};
        const pd_status status =
            band->alone < 0 || apply == pd_user_stage ? apply(band, &context) : PD_OK;
        if (status != PD_OK) {
            return (pd_outcome){.status = status, .cause = "order"};
        }
    }
    return PD_SUCCESS;
}
