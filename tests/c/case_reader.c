#include "case_reader.h"

#include "decode/stages.h"

#define MAX_VOCAB ((size_t)262144)

void read_bytes(FILE *file, void *to, size_t size)
{
    require(!ferror(file) && !feof(file) && fread(to, 1, size, file) == size, "the file is cut");
}

uint64_t read_integer(FILE *file)
{
    uint64_t value = 0;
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

void *read_list(FILE *file, size_t item_size, size_t *count)
{
    void *items = new_list(file, item_size, count);
    if (items) {
        read_bytes(file, items, *count * item_size);
    }
    return items;
}

pd_tokens read_tokens(FILE *file)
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

void read_settings(FILE *file, pd_settings *settings)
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

pd_mask read_mask(FILE *file)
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

pd_row read_row(FILE *file, const pd_settings *settings)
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
