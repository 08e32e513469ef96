/* What a search holds, and how a step begins and is committed. */
#include "beam/search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool start_group(pd_group *group, const pd_row *origin, const pd_search_options *options)
{
    const size_t width = options->width;
    const size_t eos_count = origin->settings->eos_token_id.count;
    group->origin = origin;
    group->wanted = options->distinct ? width : (eos_count > 1 ? 1 + eos_count : 2) * width;
    group->room = options->constraints.count ? options->constraints.phrases.count + 1 : 0;
    group->candidates = calloc(group->wanted + group->room * width, sizeof *group->candidates);
    group->slots = calloc(width, sizeof *group->slots);
    group->word_ends = calloc(width * options->constraints.count + 1, sizeof *group->word_ends);
    group->slot_of = calloc(width, sizeof *group->slot_of);
    group->beam_of = calloc(width, sizeof *group->beam_of);
    group->now.live = calloc(2 * width, sizeof(pd_entry));
    group->next.live = calloc(2 * width, sizeof(pd_entry));
    group->rivals.penalty = (float)options->diversity_penalty;
    atomic_flag_clear(&group->merging);
    if (!group->candidates || !group->slots || !group->word_ends || !group->slot_of ||
        !group->beam_of || !group->now.live || !group->next.live) {
        return false;
    }
    for (size_t i = 0; i < width; i++) {
        group->slot_of[i] = (int32_t)i;
        group->slots[i].words.ends = group->word_ends + i * options->constraints.count;
    }
    group->now.finished = group->now.live + width;
    group->next.finished = group->next.live + width;
    group->now.live[group->now.live_count++] = (pd_entry){.node = PD_ROOT};
    return true;
}

pd_status pd_search_start(pd_search *search)
{
    const pd_search_options *options = &search->options;
    const size_t count = pd_search_group_count(search);
    search->groups = calloc(count + 1, sizeof *search->groups);
    search->assignments = calloc(count * options->width + 1, sizeof *search->assignments);
    search->chosen = calloc(count * options->width + 1, sizeof *search->chosen);
    bool ok = search->groups && search->assignments && search->chosen;
    for (size_t i = 0; ok && i < count; i++) {
        ok = start_group(&search->groups[i], &search->origins[i / options->groups], options);
    }
    return ok ? PD_OK : PD_NO_MEMORY;
}

void pd_search_free(pd_search *search)
{
    for (size_t i = 0; search->groups && i < pd_search_group_count(search); i++) {
        pd_group *group = &search->groups[i];
        for (size_t slot = 0; group->slots && slot < search->options.width; slot++) {
            pd_row_free(&group->slots[slot].row);
        }
        free(group->slots);
        free(group->word_ends);
        free(group->candidates);
        free(group->slot_of);
        free(group->beam_of);
        free(group->now.live);
        free(group->next.live);
    }
    free(search->groups);
    free(search->assignments);
    free(search->chosen);
    free(search->nodes);
    free(search->keys);
    pd_sequences_free(&search->options.stop);
    pd_constraints_free(&search->options.constraints);
}

size_t pd_search_rows(const pd_search *search)
{
    size_t rows = 0;
    for (size_t i = 0; i < pd_search_group_count(search); i++) {
        rows += search->groups[i].now.live_count;
    }
    return search->steps == 0 ? search->prompt_count : rows;
}

pd_status pd_search_reserve(pd_search *search, size_t nodes)
{
    if (nodes <= search->node_capacity) {
        return PD_OK;
    }
    pd_node *grown = nodes < INT32_MAX ? realloc(search->nodes, 2 * nodes * sizeof *grown) : NULL;
    if (!grown) {
        return PD_NO_MEMORY;
    }
    search->nodes = grown;
    if (search->options.distinct) {
        double *keys = realloc(search->keys, 2 * nodes * sizeof *keys);
        if (!keys) {
            return PD_NO_MEMORY;
        }
        search->keys = keys;
    }
    search->node_capacity = 2 * nodes;
    return PD_OK;
}

static bool is_sound_entry(const pd_search *search, pd_entry entry, const int32_t *depths,
                           bool live)
{
    if (entry.node < PD_ROOT || entry.node >= (int64_t)search->node_count || isnan(entry.value)) {
        return false;
    }
    const size_t depth = entry.node == PD_ROOT ? 0 : (size_t)depths[entry.node];
    return live ? depth == search->steps
                : depth <= search->steps && entry.ending > PD_GOES_ON &&
                      entry.ending <= PD_ENDS_LENGTH;
}

bool pd_search_is_sound(const pd_search *search, int32_t *depths)
{
    for (size_t i = 0; i < search->node_count; i++) {
        const pd_node node = search->nodes[i];
        if (node.parent < PD_ROOT || node.parent >= (int64_t)i ||
            (size_t)node.token >= PD_MAX_VOCAB || (search->keys && isnan(search->keys[i]))) {
            return false;
        }
        depths[i] = node.parent == PD_ROOT ? 1 : depths[node.parent] + 1;
    }
    bool sound = true;
    for (size_t i = 0; sound && i < pd_search_group_count(search); i++) {
        const pd_standing *now = &search->groups[i].now;
        sound = search->steps
                    ? now->live_count == 0 || search->steps < search->groups[i].origin->limit
                    : now->live_count == 1;
        for (size_t j = 0; j < now->live_count; j++) {
            sound &= is_sound_entry(search, now->live[j], depths, true);
        }
        for (size_t j = 0; j < now->finished_count; j++) {
            sound &= is_sound_entry(search, now->finished[j], depths, false);
        }
    }
    return sound;
}

pd_status pd_search_begin(pd_search *search)
{
    search->next_node_count = search->node_count;
    const size_t most = 2 * pd_search_group_count(search) * search->options.width;
    return pd_search_reserve(search, search->node_count + most);
}

/* Adds the previous group's tokens to those of the groups before it. As in transformers, a group
 * that is done counts as having chosen the pad token for each of its beams. */
static void note_rivals(pd_search *search, size_t prompt, size_t index)
{
    const size_t width = search->options.width;
    const pd_group *previous = pd_search_group(search, prompt, index - 1);
    const int64_t pad = previous->origin->settings->pad_token_id;
    int32_t added[PD_MAX_BEAMS];
    size_t count = 0;
    for (size_t i = 0; i < previous->chosen_count; i++) {
        added[count++] = search->nodes[previous->next.live[i].node].token;
    }
    while (previous->now.live_count == 0 && pad >= 0 && count < width) {
        added[count++] = (int32_t)pad;
    }
    qsort(added, count, sizeof *added, pd_compare_tokens);

    /* The earlier groups' tokens are sorted already, so the new ones are merged in from the end. */
    size_t earlier = previous->rivals.tokens.count;
    const pd_tokens tokens = {search->chosen + prompt * search->options.groups * width,
                              earlier + count};
    for (size_t place = tokens.count; count > 0; place--) {
        const bool is_earlier = earlier > 0 && tokens.ids[earlier - 1] > added[count - 1];
        tokens.ids[place - 1] = is_earlier ? tokens.ids[--earlier] : added[--count];
    }
    pd_search_group(search, prompt, index)->rivals.tokens = tokens;
}

void pd_search_open_group(pd_search *search, size_t index)
{
    size_t row = 0;
    for (size_t prompt = 0; prompt < search->prompt_count; prompt++) {
        pd_group *open = pd_search_group(search, prompt, index);
        open->candidate_count = open->extra_count = 0;
        if (index > 0) {
            note_rivals(search, prompt, index);
        }
        for (size_t i = 0; i < search->options.groups; i++) {
            pd_group *group = pd_search_group(search, prompt, i);
            /* At first, a prompt's one row serves all its groups. */
            const size_t rows = search->steps > 0 || group == open ? group->now.live_count : 0;
            for (size_t beam = 0; beam < rows; beam++) {
                search->assignments[row++] = (pd_assignment){group == open ? open : NULL, beam};
            }
        }
    }
}

size_t pd_search_next_rows(const pd_search *search, int64_t *tokens, int64_t *parents)
{
    size_t rows = 0;
    for (size_t i = 0; i < pd_search_group_count(search); i++) {
        const pd_standing *next = &search->groups[i].next;
        for (size_t beam = 0; tokens && beam < next->live_count; beam++) {
            tokens[rows + beam] = search->nodes[next->live[beam].node].token;
            parents[rows + beam] = search->nodes[next->live[beam].node].row;
        }
        rows += next->live_count;
    }
    return rows;
}

/* A beam's first child takes over its slot; the other children get the slots that are left. */
static void pass_on_slots(pd_group *group, size_t width)
{
    bool taken[PD_MAX_BEAMS];
    memset(taken, 0, width * sizeof *taken);
    for (size_t i = 0; i < group->next.live_count; i++) {
        const int32_t slot = group->slot_of[group->beam_of[i]];
        group->beam_of[i] = taken[slot] ? -1 : slot;
        taken[slot] = true;
    }
    int32_t spare = 0;
    for (size_t i = 0; i < group->next.live_count; i++) {
        while (group->beam_of[i] < 0 && taken[spare]) {
            spare++;
        }
        group->slot_of[i] = group->beam_of[i] < 0 ? spare++ : group->beam_of[i];
    }
}

void pd_search_commit(pd_search *search)
{
    for (size_t i = 0; i < pd_search_group_count(search); i++) {
        pd_group *group = &search->groups[i];
        pass_on_slots(group, search->options.width);
        const pd_standing old = group->now;
        group->now = group->next;
        group->next = old;
    }
    search->node_count = search->next_node_count;
    search->steps++;
}
