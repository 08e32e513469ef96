/* One sequence that is being generated: everything that decides its next token, but the logits. */
#ifndef PD_ROW_H
#define PD_ROW_H

#include "decode/history.h"
#include "kernels/philox.h"

/* In diverse beam search, the tokens that earlier groups chose in this step, in ascending order. */
typedef struct {
    pd_tokens tokens;
    float penalty;
} pd_rivals;

typedef struct {
    const pd_settings *settings; /* not owned */
    const pd_rivals *rivals;     /* not owned; usually NULL */
    pd_history history;
    uint64_t seed, stream;
    uint64_t first_step; /* the step is this plus the number of generated tokens */
    size_t limit;        /* max_new_tokens, or SIZE_MAX */
    bool finished;
} pd_row;

void pd_row_free(pd_row *row);
pd_status pd_row_copy(pd_row *copy, const pd_row *row);

/* Makes room for this many more tokens. */
pd_status pd_row_reserve(pd_row *row, size_t count);
/* Appends a generated token, for which there must be room. */
void pd_row_accept(pd_row *row, int32_t token);
/* Forgets the last `count` generated tokens. */
void pd_row_rewind(pd_row *row, size_t count);

/* Refuses ids in the history or the settings that the vocabulary lacks. */
pd_outcome pd_row_check(const pd_row *row, size_t vocab);

static inline pd_noise pd_row_noise(const pd_row *row)
{
    return pd_noise_at(row->seed, row->stream,
                       row->first_step + pd_history_generated(&row->history));
}

/* One round of the hash that gives default streams, which starts from 0. */
static inline uint64_t pd_hash_add(uint64_t hash, uint64_t item)
{
    uint64_t z = hash + item + 0x9E3779B97F4A7C15U;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return z ^ z >> 31;
}

#endif
