/* The loop around a llama.cpp sampler chain. llama_sampler_sample() needs a loaded model, so this
 * does its work on given logits: refill a reused candidate array, apply the chain, accept the
 * token. llama.cpp's functions arrive as pointers, so building this needs neither its headers nor a
 * link. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The layouts of llama_token_data and llama_token_data_array. */
typedef struct {
    int32_t id;
    float logit;
    float p;
} candidate;

typedef struct {
    candidate *data;
    size_t size;
    int64_t selected;
    bool sorted;
} candidate_array;

typedef void apply_fn(void *chain, candidate_array *candidates);
typedef void accept_fn(void *chain, int32_t token);

/* Run one row through a chain. `scratch` has room for `vocab` candidates. */
candidate_array apply_row(apply_fn *apply, void *chain, const float *logits, int32_t vocab,
                          candidate *scratch)
{
    for (int32_t id = 0; id < vocab; id++) {
        scratch[id] = (candidate){id, logits[id], 0.0F};
    }
    candidate_array candidates = {scratch, (size_t)vocab, -1, false};
    apply(chain, &candidates);
    return candidates;
}

/* Draw a token for each row with that row's chain. False if a chain selected none. */
bool sample_rows(apply_fn *apply, accept_fn *accept, void *const *chains, const float *logits,
                 size_t rows, int32_t vocab, candidate *scratch, int64_t *tokens)
{
    for (size_t row = 0; row < rows; row++) {
        const float *values = logits + (row * (size_t)vocab);
        candidate_array candidates = apply_row(apply, chains[row], values, vocab, scratch);
        if (candidates.selected < 0) {
            return false;
        }
        int32_t token = candidates.data[candidates.selected].id;
        accept(chains[row], token);
        tokens[row] = token;
    }
    return true;
}
