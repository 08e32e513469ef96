/* A row's tokens, with an index that lets the penalties skip rereading them.
 *
 * The index is a cache: it catches up when an edit asks for it, and undoes tokens one by one when
 * the history is cut. A zeroed pd_history is empty. */
#ifndef PD_HISTORY_H
#define PD_HISTORY_H

#include "decode/settings.h"
#include "decode/status.h"

typedef struct {
    int32_t token;
    int32_t last;  /* its latest position */
    int32_t count; /* its occurrences from counted_from on */
} pd_seen;

typedef struct {
    int32_t seen;     /* this token's place in `seen` */
    int32_t previous; /* the position of its previous occurrence, or -1 */
} pd_link;

typedef struct {
    pd_link *links; /* one for each of the first `length` positions */
    size_t length, capacity;
    pd_seen *seen; /* the distinct tokens, by first occurrence */
    size_t seen_count;
    int32_t *table; /* open addressing: 1 + a place in `seen` */
    size_t table_size;
    size_t counted_from;
} pd_index;

/* The thinking sections among the first `read` tokens. Another cache: zeroing it is always safe. */
typedef struct {
    size_t read;
    size_t marked; /* where the last marker that counted ends */
    size_t spent;  /* generated tokens in the closed ones */
    size_t opened; /* where the generated tokens of the open one start */
    bool inside;
} pd_thinking;

typedef struct {
    int32_t *tokens;
    size_t length, capacity, prompt_length;
    int32_t largest; /* no token is larger */
    pd_index *index;
    pd_thinking thinking;
} pd_history;

void pd_history_free(pd_history *history);
pd_status pd_history_copy(pd_history *copy, const pd_history *history);

/* Makes room, so that the next `extra` pushes cannot fail. */
pd_status pd_history_reserve(pd_history *history, size_t extra);
void pd_history_push(pd_history *history, int32_t token);
void pd_history_cut(pd_history *history, size_t length);

/* A token from position `first` on that is outside the vocabulary, or -1. */
int32_t pd_history_outside(const pd_history *history, size_t first, size_t vocab);
bool pd_history_ends_with(const pd_history *history, const int32_t *ids, size_t count);

/* Brings the index up to date. NULL when memory runs out. */
pd_index *pd_history_index(pd_history *history);
void pd_index_count_from(pd_index *index, size_t position);

static inline size_t pd_history_generated(const pd_history *history)
{
    return history->length - history->prompt_length;
}

#endif
