/* Beam search over many prompts.
 *
 * The sequences form one tree of back-pointers. A step goes through the groups of beams in turn:
 *
 *   pd_search_begin
 *   for each group:  pd_search_open_group, pd_search_propose for each row (on any threads),
 *                    pd_search_gather, pd_search_choose
 *   pd_search_commit
 *
 * Only the commit changes what the search holds, and it cannot fail. */
#ifndef PD_SEARCH_H
#define PD_SEARCH_H

#include <stdatomic.h>

#include "beam/constraints.h"
#include "decode/row.h"
#include "decode/view.h"

#define PD_MAX_BEAMS 4096
#define PD_ROOT (-1)

typedef enum {
    PD_GOES_ON,
    PD_ENDS_EOS,
    PD_ENDS_STOP,
    PD_ENDS_LENGTH
} pd_ending;
typedef enum {
    PD_STOP_HEURISTIC,
    PD_STOP_EARLY,
    PD_STOP_NEVER
} pd_early_stopping;

/* pydecode/beam.py mirrors pd_node and pd_entry. */
typedef struct {
    int32_t parent, token;
    int32_t row; /* the row of logits that the token came from, at its step */
    float raw, processed;
} pd_node;

typedef struct {
    double value; /* a live beam's sum, or a finished sequence's score */
    int32_t node;
    int32_t ending;
} pd_entry;

/* Both lists are best first. */
typedef struct {
    pd_entry *live, *finished;
    size_t live_count, finished_count;
} pd_standing;

/* A live beam's history and its index. It is a cache: before use it moves through the tree to the
 * beam's node, which costs only the tokens since the two paths parted. */
typedef struct {
    pd_row row;
    int32_t node;
    bool has_prompt;
    pd_words_met words;
} pd_slot;

typedef struct {
    double priority, sum;
    int32_t beam;
    pd_node node;
    pd_ending ending;
    int32_t missing; /* tokens still to come before the forced words are all there */
    int32_t turn;    /* its place in the queue for the next beams */
} pd_candidate;

/* The beams of one prompt, or of one of its groups. */
typedef struct {
    const pd_row *origin;
    pd_standing now, next;
    pd_slot *slots;
    size_t *word_ends;   /* the memory of the slots' words */
    int32_t *slot_of;    /* for each live beam */
    int32_t *beam_of;    /* for each next beam, the live one that it continues */
    size_t chosen_count; /* of next.live, counting beams that then ended with the group */
    pd_rivals rivals;    /* what earlier groups chose in this step */
    size_t wanted;       /* the best this many candidates count */
    size_t room;         /* past `wanted`, what each beam may add for the sake of forced words */
    pd_candidate *candidates;
    size_t candidate_count, extra_count;
    atomic_flag merging;
} pd_group;

typedef struct {
    size_t width; /* beams in a group */
    size_t groups;
    double length_penalty, diversity_penalty;
    pd_early_stopping early_stopping;
    bool gnmt, renormalize, sample;
    bool normalized;   /* the caller's logits are log-probabilities already */
    bool admit_by_sum; /* sampled candidates queue by their sums, not in the order drawn */
    /* Stochastic beam search (Kool et al. 2019), which needs `sample`, `renormalize` and one group.
     * Beams and finished sequences share the `width` places, and rank by their nodes' keys. */
    bool distinct;
    pd_sequences stop;
    pd_constraints constraints;
} pd_search_options;

typedef struct {
    pd_group *group; /* NULL if the row belongs to another group than the open one */
    size_t beam;
} pd_assignment;

typedef struct {
    pd_search_options options;
    pd_row *origins; /* each prompt's settings, tokens, seed and limit */
    size_t prompt_count;
    pd_group *groups; /* prompt by prompt */
    pd_node *nodes;
    /* With `distinct`, for each node the best that any sequence through it scores in the race. */
    double *keys;
    size_t node_count, next_node_count, node_capacity;
    size_t steps;
    pd_assignment *assignments; /* for each row of logits */
    int32_t *chosen;            /* the memory of the groups' rivals */
} pd_search;

/* Call once options and origins are filled and the rest is zero. */
pd_status pd_search_start(pd_search *search);
/* Frees all but the origins. */
void pd_search_free(pd_search *search);
/* How many rows of logits the next step takes; 0 when the search is done. */
size_t pd_search_rows(const pd_search *search);
pd_status pd_search_reserve(pd_search *search, size_t nodes);
/* Whether nodes and standings that came from outside are those of a possible search. */
bool pd_search_is_sound(const pd_search *search, int32_t *depths);

pd_status pd_search_begin(pd_search *search);
void pd_search_open_group(pd_search *search, size_t index);
pd_outcome pd_search_propose(const pd_search *search, size_t row, pd_scratch *scratch,
                             pd_logits logits, pd_mask mask);
/* Sorts each prompt's candidates. Before choosing, the caller may set more of them to end. */
void pd_search_gather(pd_search *search, size_t index);
void pd_search_choose(pd_search *search, size_t index);
/* The rows that the commit will leave. NULL arrays only count them. */
size_t pd_search_next_rows(const pd_search *search, int64_t *tokens, int64_t *parents);
void pd_search_commit(pd_search *search);

static inline pd_group *pd_search_group(const pd_search *search, size_t prompt, size_t group)
{
    return &search->groups[prompt * search->options.groups + group];
}

static inline size_t pd_search_group_count(const pd_search *search)
{
    return search->prompt_count * search->options.groups;
}

/* Ties go to the lower beam, then the lower token. */
static inline bool pd_candidate_leads(const pd_candidate *a, const pd_candidate *b)
{
    if (a->priority != b->priority) {
        return a->priority > b->priority;
    }
    return a->beam != b->beam ? a->beam < b->beam : a->node.token < b->node.token;
}

#endif
