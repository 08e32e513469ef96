/* Runs the beam searches of case_file.py, and compares their results with the oracle's.
 *
 * The model is a table of log-probabilities, whose row is chosen by the step and the last token,
 * so that no two paths share a sum. They are normalised already, so no BLAS is needed. */
#include <math.h>

#include "beam/search.h"
#include "case_reader.h"
#include "check.h"

#define MAX_WIDTH 8

typedef struct {
    float *values;
    size_t rows, vocab;
} table;

static bool run_search(pd_search *search, pd_scratch *scratch, table model)
{
    const pd_history *prompt = &search->origins->history;
    int64_t last[MAX_WIDTH] = {prompt->tokens[prompt->length - 1]};
    int64_t parents[MAX_WIDTH];
    while (pd_search_rows(search) > 0) {
        require(pd_search_begin(search) == PD_OK, "out of memory");
        pd_search_open_group(search, 0);
        for (size_t row = 0; row < pd_search_rows(search); row++) {
            const size_t index = 3 * search->steps + (size_t)last[row] % 3;
            require(index < model.rows, "the model is too short");
            const float *values = model.values + index * model.vocab;
            const pd_logits logits = {.data = (const char *)values,
                                      .dtype = PD_FLOAT32,
                                      .stride = sizeof *values,
                                      .vocab = model.vocab};
            const pd_outcome outcome =
                pd_search_propose(search, row, scratch, logits, (pd_mask){0});
            CHECK(outcome.status == PD_OK, "status %d", outcome.status);
        }
        pd_search_gather(search, 0);
        pd_search_choose(search, 0);
        pd_search_next_rows(search, last, parents);
        pd_search_commit(search);
    }
    return true;
}

static bool is_result(const pd_search *search, pd_entry entry, pd_tokens tokens, double score)
{
    int32_t node = entry.node;
    for (size_t i = tokens.count; i > 0; i--, node = search->nodes[node].parent) {
        if (node == PD_ROOT || search->nodes[node].token != tokens.ids[i - 1]) {
            return false;
        }
    }
    return node == PD_ROOT && fabs(entry.value - score) <= 1e-6 * (1 + fabs(score));
}

static bool has_the_results(FILE *file, const pd_search *search)
{
    const pd_standing *standing = &search->groups->now;
    const size_t count = read_integer(file);
    bool same = standing->finished_count == count;
    for (size_t i = 0; i < count; i++) {
        const pd_tokens tokens = read_tokens(file);
        double score;
        read_bytes(file, &score, sizeof score);
        same = same && is_result(search, standing->finished[i], tokens, score);
        free(tokens.ids);
    }
    return same;
}

static bool replay_search(FILE *file, const pd_kernels *kernels)
{
    table model = {.rows = read_integer(file)};
    model.values = read_list(file, sizeof *model.values, &model.vocab);
    require(model.rows > 0, "the model is empty");
    model.vocab /= model.rows;
    pd_settings settings = {0};
    read_settings(file, &settings);
    pd_row origin = read_row(file, &settings);
    origin.limit = read_integer(file);
    pd_search search = {
        .options = {.groups = 1, .normalized = true}, .origins = &origin, .prompt_count = 1};
    search.options.width = read_integer(file);
    search.options.sample = read_integer(file);
    read_bytes(file, &search.options.length_penalty, sizeof(double));
    require(search.options.width <= MAX_WIDTH, "there are too many beams");
    pd_scratch *scratch = pd_scratch_new(model.vocab);
    require(scratch && pd_search_start(&search) == PD_OK, "out of memory");
    scratch->kernels = kernels;

    const bool ran = run_search(&search, scratch, model);
    const bool same = has_the_results(file, &search);
    pd_search_free(&search);
    pd_scratch_free(scratch);
    pd_row_free(&origin);
    pd_settings_free(&settings);
    free(model.values);
    return ran && same;
}

bool replay_beams(const pd_kernels *kernels, FILE *cases)
{
    const size_t count = read_integer(cases);
    size_t wrong = 0;
    for (size_t i = 0; i < count; i++) {
        if (!replay_search(cases, kernels)) {
            printf("search %zu differs from the oracle's\n", i);
            wrong++;
        }
    }
    printf("%s: %zu beam searches, of which %zu wrong\n", kernels->name, count, wrong);
    return count > 0 && wrong == 0;
}
