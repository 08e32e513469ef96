/* One live beam's candidates, from its row of logits. */
#include "beam/search.h"

#include <float.h>
#include <sched.h>

#include "decode/distribution.h"
#include "decode/edits.h"
#include "decode/heap.h"
#include "decode/race.h"
#include "decode/stages.h"

typedef struct {
    const pd_search *search;
    pd_group *group;
    pd_row *row;
    pd_view view;
    pd_band band;
    pd_candidate blank;   /* what all this beam's candidates share */
    double offset;        /* a token's log-probability, less its log-weight in the band */
    float top, log_total; /* of the model's row, unless the view was shifted by them */
    const bool *met;      /* which forced words the beam holds */
} proposal;

static pd_status move_slot(const pd_search *search, const pd_group *group, pd_slot *slot,
                           int32_t target)
{
    pd_history *history = &slot->row.history;
    if (!slot->has_prompt) {
        pd_row_free(&slot->row);
        const pd_status status = pd_row_copy(&slot->row, group->origin);
        if (status != PD_OK) {
            return status;
        }
        slot->row.rivals = &group->rivals;
        slot->node = PD_ROOT;
        slot->has_prompt = true;
    }
    const size_t held = pd_history_generated(history);
    const pd_status status = pd_history_reserve(history, search->steps - held + 1);
    if (status != PD_OK) {
        return status;
    }
    size_t shared = search->steps;
    for (int32_t wanted = target; shared > held || wanted != slot->node; shared--) {
        wanted = search->nodes[wanted].parent;
        slot->node = shared > held ? slot->node : search->nodes[slot->node].parent;
    }
    pd_history_cut(history, history->prompt_length + shared);
    slot->words.searched = pd_min_size(slot->words.searched, shared);
    /* The tree gives the missing tokens last first, so they are put in place before the pushes. */
    int32_t *generated = history->tokens + history->prompt_length;
    slot->node = target;
    for (size_t depth = search->steps; depth > shared; target = search->nodes[target].parent) {
        generated[--depth] = search->nodes[target].token;
    }
    while (shared < search->steps) {
        pd_history_push(history, generated[shared++]);
    }
    return PD_OK;
}

/* The log-softmax is over the whole row, whatever the mask allows. A search for distinct samples
 * edits the logits themselves, as a sampler does. */
static pd_outcome open_logprobs(proposal *beam, pd_scratch *scratch, pd_logits logits, pd_mask mask)
{
    const pd_search_options *options = &beam->search->options;
    pd_outcome outcome = pd_view_open_finite(&beam->view, scratch, logits);
    if (outcome.status != PD_OK) {
        return outcome;
    }
    const bool shifts = pd_band_open(&beam->band, &beam->view, 1) && !options->normalized;
    const float log_total = shifts ? (float)pd_log_total_blas(&beam->band) : 0;
    if (mask.data) {
        outcome = pd_view_open(&beam->view, scratch, logits, mask);
    }
    if (shifts && options->distinct) {
        beam->top = beam->band.top;
        beam->log_total = log_total;
    } else if (shifts) {
        pd_view_shift(&beam->view, beam->band.top, log_total);
    }
    return outcome;
}

static pd_ending ending_of(const proposal *beam, int32_t token)
{
    const pd_history *history = &beam->row->history;
    const size_t length = pd_history_generated(history) + 1;
    if (pd_tokens_hold(beam->row->settings->eos_token_id, token)) {
        return PD_ENDS_EOS;
    }
    const pd_sequences stops = beam->search->options.stop;
    for (size_t i = 0; i < stops.count; i++) {
        const pd_tokens stop = stops.items[i];
        if (stop.count <= length && stop.ids[stop.count - 1] == token &&
            pd_history_ends_with(history, stop.ids, stop.count - 1)) {
            return PD_ENDS_STOP;
        }
    }
    return length >= beam->row->limit ? PD_ENDS_LENGTH : PD_GOES_ON;
}

static pd_candidate candidate_of(const proposal *beam, int32_t token, float value)
{
    const bool plain = !beam->search->options.renormalize;
    const double logprob = plain ? value / beam->band.temperature
                                 : pd_band_log_weight(&beam->band, value) + beam->offset;
    pd_candidate candidate = beam->blank;
    candidate.sum += logprob;
    candidate.priority = candidate.sum;
    candidate.node.token = token;
    candidate.node.processed = (float)logprob;
    return candidate;
}

/* Fills in what only the candidates that may be kept need. */
static void complete(const proposal *beam, pd_candidate *candidate)
{
    const pd_constraints *constraints = &beam->search->options.constraints;
    pd_history *history = &beam->row->history;
    candidate->node.raw =
        pd_view_unedited(&beam->view, candidate->node.token) - beam->top - beam->log_total;
    candidate->ending = ending_of(beam, candidate->node.token);
    if (constraints->count) {
        pd_history longer = *history;
        pd_history_push(&longer, candidate->node.token);
        candidate->missing = pd_constraints_missing(constraints, &longer, beam->met);
    }
}

/* The group keeps its best candidates in a heap with the worst on top. Their order is total, so it
 * does not matter which beam gets there first. */
static void offer(const proposal *beam, pd_candidate candidate)
{
    pd_group *group = beam->group;
    pd_candidate *heap = group->candidates;
    const bool full = group->candidate_count == group->wanted;
    if (!isfinite(candidate.sum) || (full && !pd_candidate_leads(&candidate, heap))) {
        return;
    }
    complete(beam, &candidate);
    PD_HEAP_OFFER(heap, group->candidate_count, group->wanted, candidate, pd_candidate_leads);
}

static void lock(pd_group *group)
{
    while (atomic_flag_test_and_set(&group->merging)) {
        sched_yield();
    }
}

/* The priority that a candidate needs, given what other beams have offered. It only rises. */
static double bar_of(pd_group *group)
{
    lock(group);
    const double bar =
        group->candidate_count == group->wanted ? group->candidates[0].priority : -INFINITY;
    atomic_flag_clear(&group->merging);
    return bar;
}

static void offer_best(proposal *beam)
{
    pd_group *group = beam->group;
    const double bar = bar_of(group);

    /* Tokens that cannot reach what other beams already offered need not be looked at. */
    pd_band contenders = beam->band;
    const double needed = bar - beam->blank.sum - beam->offset + beam->band.top;
    const double margin =
        1e-6 * (fabs(bar) + fabs(beam->blank.sum) + fabs(needed) + fabs(beam->offset));
    if (needed - margin > contenders.top) {
        return;
    }
    contenders.floor = (float)fmin(fmax(needed - margin, -FLT_MAX), contenders.top);
    const uint64_t *keys = beam->view.scratch->keys;
    const size_t count = pd_band_best(&contenders, group->wanted);
    lock(group);
    for (size_t i = 0; i < count; i++) {
        offer(beam, candidate_of(beam, pd_key_token(keys[i]), pd_key_value(keys[i])));
    }
    atomic_flag_clear(&group->merging);
}

static double own_key(const proposal *beam)
{
    const int32_t parent = beam->blank.node.parent;
    return parent == PD_ROOT ? 0 : beam->search->keys[parent];
}

/* Think of e^-key as the time at which the first sequence through a node arrives. A beam's winner
 * arrives when the beam does, and each other token later by as much as it lost the race by. */
static double key_of(const proposal *beam, double priority, double behind)
{
    const double own = own_key(beam);
    const double lag = priority - log(-expm1(-behind));
    return behind > 0 ? fmin(own, lag) - log1p(exp(-fabs(own - lag))) : own;
}

/* The inverse of key_of, for a key under the beam's own. `best` is the winner's priority. */
static double priority_for_key(const proposal *beam, double key, double best)
{
    const double lag = key - log(-expm1(key - own_key(beam)));
    return fmin(best, lag) - log1p(exp(-fabs(best - lag)));
}

/* A score in the race under which no token of this beam reaches the bar. Without it, each beam
 * would draw as many candidates as the whole group wants. The margins are far above rounding. */
static double score_needed(const proposal *beam, double bar, double best_score)
{
    const pd_search_options *options = &beam->search->options;
    const double offset =
        options->renormalize ? beam->offset : (double)beam->band.top / beam->band.temperature;
    const double start = beam->blank.sum + offset; /* a token's priority, less its score */
    const double margin = 1e-6 * (1 + fabs(bar) + fabs(beam->blank.sum) + fabs(offset));
    double priority = bar - margin;
    if (options->distinct) {
        if (priority >= own_key(beam)) {
            return INFINITY;
        }
        priority = priority_for_key(beam, priority, start + best_score);
    }
    return priority - start - margin;
}

static pd_status offer_drawn(proposal *beam, const pd_noise *noise)
{
    pd_group *group = beam->group;
    const size_t places = pd_min_size(group->wanted, beam->view.vocab);
    pd_runner *runners = pd_scratch_spare(beam->view.scratch, places * sizeof *runners);
    if (!runners) {
        return PD_NO_MEMORY;
    }
    pd_race race = pd_race_start(&beam->band, noise);
    pd_runner winner = {0};
    if (beam->search->options.distinct) {
        pd_race_run(&race, &winner, 1);
    }
    const double bar = bar_of(group);
    if (isfinite(bar)) {
        pd_race_require(&race, score_needed(beam, bar, winner.score));
    }
    const size_t count = pd_race_run(&race, runners, places);
    lock(group);
    for (size_t i = 0; i < count; i++) {
        pd_candidate candidate = candidate_of(beam, runners[i].token, runners[i].value);
        candidate.priority -= runners[i].log_noise;
        if (beam->search->options.distinct) {
            candidate.priority = key_of(beam, candidate.priority, winner.score - runners[i].score);
        }
        offer(beam, candidate);
    }
    atomic_flag_clear(&group->merging);
    return PD_OK;
}

static void add_extra(const proposal *beam, int32_t token)
{
    pd_group *group = beam->group;
    pd_candidate candidate = candidate_of(beam, token, pd_view_get(&beam->view, token));
    if (isfinite(candidate.sum)) {
        complete(beam, &candidate);
        lock(group);
        group->candidates[group->wanted + group->extra_count++] = candidate;
        atomic_flag_clear(&group->merging);
    }
}

/* However unlikely they are: the beam's own best token, and each that brings a forced word nearer.
 */
static void add_extras(const proposal *beam)
{
    const pd_constraints *constraints = &beam->search->options.constraints;
    add_extra(beam, pd_view_first(&beam->view, beam->band.top));
    for (size_t i = 0; i < constraints->phrases.count; i++) {
        const pd_tokens phrase = constraints->phrases.items[i];
        if (!beam->met[constraints->word_of.ids[i]]) {
            add_extra(beam, phrase.ids[pd_phrase_progress(phrase, &beam->row->history)]);
        }
    }
}

/* EOS has to wait for the forced words. */
static pd_outcome apply_constraints(proposal *beam, pd_words_met *words)
{
    const pd_constraints *constraints = &beam->search->options.constraints;
    const int32_t outside = pd_constraints_outside(constraints, beam->view.vocab);
    bool *met = pd_scratch_spare(beam->view.scratch, constraints->count * sizeof *met);
    if (outside >= 0 || !met) {
        return (pd_outcome){met ? PD_BAD_TOKEN : PD_NO_MEMORY, outside, "force_words_ids"};
    }
    beam->met = met;
    const pd_tokens eos = beam->row->settings->eos_token_id;
    const bool all_met = pd_constraints_met(constraints, &beam->row->history, words, met);
    for (size_t i = 0; !all_met && i < eos.count; i++) {
        pd_view_ban(&beam->view, eos.ids[i]);
    }
    return PD_SUCCESS;
}

static pd_outcome offer_candidates(proposal *beam)
{
    const pd_search_options *options = &beam->search->options;
    const pd_settings *settings = beam->row->settings;
    /* A beam with no token left dies, but that would bias the samples. */
    if (!pd_band_open(&beam->band, &beam->view, settings->min_tokens_to_keep)) {
        return options->distinct ? (pd_outcome){.status = PD_EMPTY, .cause = "any"} : PD_SUCCESS;
    }
    pd_noise noise = pd_row_noise(beam->row);
    noise.first_lane = (uint32_t)beam->blank.beam * PD_LANES_PER_BEAM;
    const pd_outcome outcome = pd_apply_stages(&beam->band, beam->row, &noise, false);
    if (outcome.status != PD_OK) {
        return outcome.status == PD_EMPTY && !options->distinct ? PD_SUCCESS : outcome;
    }
    beam->offset = options->distinct      ? -pd_log_total(&beam->band)
                   : options->renormalize ? -pd_log_total_blas(&beam->band)
                                          : beam->band.top;
    if (options->sample) {
        return pd_outcome_of(offer_drawn(beam, &noise));
    }
    offer_best(beam);
    if (options->constraints.count) {
        add_extras(beam);
    }
    return PD_SUCCESS;
}

pd_outcome pd_search_propose(const pd_search *search, size_t row, pd_scratch *scratch,
                             pd_logits logits, pd_mask mask)
{
    pd_group *group = search->assignments[row].group;
    if (!group) {
        return PD_SUCCESS;
    }
    const size_t index = search->assignments[row].beam;
    const pd_entry live = group->now.live[index];
    pd_slot *slot = &group->slots[group->slot_of[index]];
    proposal beam = {.search = search, .group = group, .row = &slot->row};
    beam.blank = (pd_candidate){.sum = live.value,
                                .beam = (int32_t)index,
                                .node = {.parent = live.node, .row = (int32_t)row}};

    pd_outcome outcome = pd_outcome_of(move_slot(search, group, slot, live.node));
    if (outcome.status == PD_OK) {
        outcome = pd_row_check(beam.row, logits.vocab);
    }
    if (outcome.status == PD_OK) {
        outcome = open_logprobs(&beam, scratch, logits, mask);
    }
    if (outcome.status == PD_OK) {
        outcome.status = pd_apply_edits(&beam.view, beam.row);
    }
    if (outcome.status == PD_OK && search->options.constraints.count) {
        outcome = apply_constraints(&beam, &slot->words);
    }
    return outcome.status == PD_OK ? offer_candidates(&beam) : outcome;
}
