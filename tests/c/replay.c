/* Reads the cases of case_file.py, draws each, and compares the token with the oracle's. */
#include <stdlib.h>

#include "check.h"
#include "decode/draw.h"
#include "decode/stages.h"

#define MAX_VOCAB ((size_t)262144)
#define MAX_REPORTS 10
#define NO_TOKEN_LEFT (-1)
#define OTHER_ERROR (-2)

static void require(bool condition, const char *problem)
{
    if (!condition) {
        printf("cannot replay: %s\n", problem);
        exit(2);
    }
}

static void read_bytes(FILE *file, void *to, size_t size)
{
    require(!ferror(file) && !feof(file) && fread(to, 1, size, file) == size, "the file is cut");
}

static uint64_t read_integer(FILE *file)
{
    uint64_t value;
    read_bytes(file, &value, sizeof value);
    return value;
}

/* Exactly as long as the list, so that AddressSanitizer sees a read past its end. */
static void *new_list(FILE *file, size_t item_size, size_t *count)
{
    *count = read_integer(file);
    require(*count <= MAX_VOCAB, "a list is too long");
    void *items = *count ? calloc(*count, item_size) : NULL;
    require(items || !*count, "out of memory");
    return items;
}

static void *read_list(FILE *file, size_t item_size, size_t *count)
{
    void *items = new_list(file, item_size, count);
    if (items) {
        read_bytes(file, items, *count * item_size);
    }
    return items;
}

static pd_tokens read_tokens(FILE *file)
{
    size_t count = 0;
    int32_t *ids = read_list(file, sizeof *ids, &count);
    return (pd_tokens){ids, ids ? count : 0};
}

static pd_sequences read_sequences(FILE *file)
{
    pd_sequences sequences;
    sequences.items = new_list(file, sizeof *sequences.items, &sequences.count);
    for (size_t i = 0; i < sequences.count; i++) {
        sequences.items[i] = read_tokens(file);
    }
    return sequences;
}

static uint8_t read_stage(FILE *file)
{
    char name[64] = {0};
    size_t length = read_integer(file);
    require(length < sizeof name, "a stage's name is too long");
    read_bytes(file, name, length);
    int index = pd_stage_index(name);
    require(index >= 0, "the core lacks a stage");
    return (uint8_t)index;
}

static void read_settings(FILE *file, pd_settings *settings)
{
#define NUMBER(name) read_bytes(file, &settings->name, sizeof settings->name);
#define SIZE(name) settings->name = read_integer(file);
#define TOKENS(name) settings->name = read_tokens(file);
#define SEQUENCES(name) settings->name = read_sequences(file);
#define FLOATS(name) settings->name.values = read_list(file, sizeof(float), &settings->name.count);
    PD_SETTINGS(NUMBER, SIZE, TOKENS, SEQUENCES, FLOATS)
    settings->stage_count = read_integer(file);
    require(settings->stage_count <= PD_MAX_STAGES, "there are too many stages");
    for (size_t i = 0; i < settings->stage_count; i++) {
        settings->order[i] = read_stage(file);
    }
    pd_settings_finish(settings);
}

static pd_mask read_mask(FILE *file)
{
    pd_mask mask = {.packed = read_integer(file)};
    mask.stride = mask.packed ? 4 : 1;
    mask.data = read_list(file, (size_t)mask.stride, &mask.length);
    return mask;
}

static void read_into_history(FILE *file, pd_history *history)
{
    pd_tokens tokens = read_tokens(file);
    require(pd_history_reserve(history, tokens.count) == PD_OK, "out of memory");
    for (size_t i = 0; i < tokens.count; i++) {
        pd_history_push(history, tokens.ids[i]);
    }
    free(tokens.ids);
}

static pd_row read_row(FILE *file, const pd_settings *settings)
{
    pd_row row = {.settings = settings, .limit = SIZE_MAX};
    read_into_history(file, &row.history);
    row.history.prompt_length = row.history.length;
    read_into_history(file, &row.history);
    row.seed = read_integer(file);
    row.stream = read_integer(file);
    row.first_step = read_integer(file) - pd_history_generated(&row.history);
    return row;
}

static int32_t draw(pd_scratch *scratch, pd_row *row, pd_logits logits, pd_mask mask, bool lazy)
{
    pd_prepared prepared;
    pd_status status = pd_prepare(&prepared, scratch, row, logits, mask, lazy).status;
    if (status != PD_OK) {
        return status == PD_EMPTY ? NO_TOKEN_LEFT : OTHER_ERROR;
    }
    return pd_draw(&prepared).token;
}

typedef struct {
    size_t draws, emptied, excused, wrong;
} counts;

/* Draws with and without deferring a cut: both ways have to give the oracle's token. */
static void replay_case(FILE *file, pd_scratch *scratch, pd_logits logits, counts *tally)
{
    pd_settings settings = {0};
    read_settings(file, &settings);
    pd_mask mask = read_mask(file);
    pd_row row = read_row(file, &settings);
    int64_t want = (int64_t)read_integer(file) - 1;
    bool close = read_integer(file); /* a comparison may go either way */
    int32_t lazy = draw(scratch, &row, logits, mask, true);
    int32_t plain = draw(scratch, &row, logits, mask, false);
    if (close && lazy == plain && plain >= 0) {
        tally->excused += plain != want;
    } else if ((lazy != want || plain != want) && tally->wrong++ < MAX_REPORTS) {
        printf("case %zu (vocabulary %zu, dtype %d): the oracle has %d, lazy %d, plain %d\n",
               tally->draws + tally->emptied, logits.vocab, logits.dtype, (int)want, lazy, plain);
    }
    tally->emptied += want == NO_TOKEN_LEFT;
    tally->draws += want != NO_TOKEN_LEFT;
    pd_row_free(&row);
    free((void *)mask.data);
    pd_settings_free(&settings);
}

bool replay(const pd_kernels *kernels, FILE *cases)
{
    counts tally = {0};
    for (uint64_t dtype; !feof(cases) && fread(&dtype, sizeof dtype, 1, cases) == 1;) {
        pd_logits logits = {.dtype = (pd_dtype)dtype};
        logits.stride = (ptrdiff_t)pd_dtype_size(logits.dtype);
        logits.data = read_list(cases, (size_t)logits.stride, &logits.vocab);
        /* As small as it may be, for AddressSanitizer again. */
        pd_scratch *scratch = pd_scratch_new(logits.vocab);
        require(scratch, "out of memory");
        scratch->kernels = kernels;
        for (uint64_t left = read_integer(cases); left > 0; left--) {
            replay_case(cases, scratch, logits, &tally);
        }
        pd_scratch_free(scratch);
        free((void *)logits.data);
    }
    printf("%s: %zu draws and %zu rows with no token left, of which %zu wrong, and %zu decided "
           "otherwise within 1e-12\n",
           kernels->name, tally.draws, tally.emptied, tally.wrong, tally.excused);
    return tally.draws > 0 && tally.wrong == 0 && 100 * tally.excused < tally.draws;
}
