#include "decode/history.h"

#include <stdlib.h>
#include <string.h>

void pd_history_free(pd_history *history)
{
    if (history->index) {
        free(history->index->links);
        free(history->index->seen);
        free(history->index->table);
        free(history->index);
    }
    free(history->tokens);
    *history = (pd_history){0};
}

pd_status pd_history_copy(pd_history *copy, const pd_history *history)
{
    *copy = (pd_history){.prompt_length = history->prompt_length};
    pd_status status = pd_history_reserve(copy, history->length);
    for (size_t i = 0; status == PD_OK && i < history->length; i++) {
        pd_history_push(copy, history->tokens[i]);
    }
    return status;
}

pd_status pd_history_reserve(pd_history *history, size_t extra)
{
    if (extra > PD_MAX_HISTORY - history->length) {
        return PD_TOO_LONG;
    }
    size_t needed = history->length + extra;
    if (needed <= history->capacity) {
        return PD_OK;
    }
    size_t capacity = needed + needed / 2 + 4;
    int32_t *tokens = realloc(history->tokens, capacity * sizeof *tokens);
    if (!tokens) {
        return PD_NO_MEMORY;
    }
    history->tokens = tokens;
    history->capacity = capacity;
    return PD_OK;
}

void pd_history_push(pd_history *history, int32_t token)
{
    history->tokens[history->length++] = token;
    history->largest = token > history->largest ? token : history->largest;
}

int32_t pd_history_outside(const pd_history *history, size_t first, size_t vocab)
{
    for (size_t i = first; (size_t)history->largest >= vocab && i < history->length; i++) {
        if ((size_t)history->tokens[i] >= vocab) {
            return history->tokens[i];
        }
    }
    return -1;
}

bool pd_history_ends_with(const pd_history *history, const int32_t *ids, size_t count)
{
    if (count > history->length) {
        return false;
    }
    for (size_t i = 1; i <= count; i++) {
        if (history->tokens[history->length - i] != ids[count - i]) {
            return false;
        }
    }
    return true;
}

/* The cell that holds this token, or the free one where it belongs. */
static int32_t *find_cell(const pd_index *index, int32_t token)
{
    size_t at = (size_t)(((uint64_t)token * 0x9E3779B97F4A7C15U) >> 36);
    for (;; at++) {
        int32_t *cell = &index->table[at & (index->table_size - 1)];
        if (*cell == 0 || index->seen[*cell - 1].token == token) {
            return cell;
        }
    }
}

static bool grow_table(pd_index *index)
{
    size_t size = index->table_size ? 2 * index->table_size : 64;
    pd_seen *seen = realloc(index->seen, size / 2 * sizeof *seen);
    if (!seen) {
        return false;
    }
    index->seen = seen;
    int32_t *table = calloc(size, sizeof *table);
    if (!table) {
        return false;
    }
    free(index->table);
    index->table = table;
    index->table_size = size;
    /* Oldest first: then no probe passes over a newer token, and the newest can simply be erased.
     */
    for (size_t i = 0; i < index->seen_count; i++) {
        *find_cell(index, seen[i].token) = (int32_t)i + 1;
    }
    return true;
}

static bool index_token(pd_index *index, int32_t token)
{
    if (2 * index->seen_count == index->table_size && !grow_table(index)) {
        return false;
    }
    int32_t *cell = find_cell(index, token);
    if (*cell == 0) {
        index->seen[index->seen_count++] = (pd_seen){.token = token, .last = -1};
        *cell = (int32_t)index->seen_count;
    }
    pd_seen *seen = &index->seen[*cell - 1];
    index->links[index->length] = (pd_link){.seen = *cell - 1, .previous = seen->last};
    seen->last = (int32_t)index->length++;
    seen->count++;
    return true;
}

static void forget_token(pd_index *index)
{
    pd_link link = index->links[--index->length];
    pd_seen *seen = &index->seen[link.seen];
    if (index->length >= index->counted_from) {
        seen->count--;
    } else {
        index->counted_from = index->length;
    }
    seen->last = link.previous;
    if (link.previous < 0) {
        *find_cell(index, seen->token) = 0;
        index->seen_count--;
    }
}

void pd_history_cut(pd_history *history, size_t length)
{
    history->length = length;
    if (history->thinking.marked > length) {
        history->thinking = (pd_thinking){0};
    } else if (history->thinking.read > length) {
        history->thinking.read = length;
    }
    while (history->index && history->index->length > length) {
        forget_token(history->index);
    }
}

pd_index *pd_history_index(pd_history *history)
{
    if (!history->index) {
        history->index = calloc(1, sizeof *history->index);
    }
    pd_index *index = history->index;
    if (!index) {
        return NULL;
    }
    if (index->capacity < history->length) {
        pd_link *links = realloc(index->links, history->capacity * sizeof *links);
        if (!links) {
            return NULL;
        }
        index->links = links;
        index->capacity = history->capacity;
    }
    while (index->length < history->length) {
        if (!index_token(index, history->tokens[index->length])) {
            return NULL;
        }
    }
    return index;
}

void pd_index_count_from(pd_index *index, size_t position)
{
    while (index->counted_from < position) {
        index->seen[index->links[index->counted_from++].seen].count--;
    }
    while (index->counted_from > position) {
        index->seen[index->links[--index->counted_from].seen].count++;
    }
}
