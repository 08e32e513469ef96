#include "decode/repeats.h"

/* The Z algorithm on the reversed history, visiting only the shifts at which the last token recurs:
 * all others match nothing. Ordinary text has few of those, and no text costs more than its length.
 */
pd_status pd_find_repeats(pd_history *history, pd_scratch *scratch, size_t first, size_t longest,
                          pd_repeat **repeats, size_t *count)
{
    *count = 0;
    const size_t span = history->length - first;
    if (span < 2) {
        return PD_OK;
    }
    const pd_index *index = pd_history_index(history);
    pd_repeat *found = pd_scratch_spare(scratch, span * (sizeof *found + sizeof(int32_t)));
    if (!index || !found) {
        return PD_NO_MEMORY;
    }
    int32_t *length_at = (int32_t *)(found + span);
    const size_t last = history->length - 1;
    const int32_t *tokens = history->tokens;
    size_t known_from = 0; /* the shifts in [known_from, known_to) repeat those from 0 */
    size_t known_to = 0;
    for (int32_t at = index->links[last].previous; at >= (int32_t)first;
         at = index->links[at].previous) {
        const size_t shift = last - (size_t)at;
        const size_t limit = pd_min_size(longest, span - shift);
        size_t length = shift < known_to
                            ? pd_min_size((size_t)length_at[shift - known_from], known_to - shift)
                            : 1;
        while (length < limit && tokens[last - length] == tokens[(size_t)at - length]) {
            length++;
        }
        if (shift + length > known_to) {
            known_from = shift;
            known_to = shift + length;
        }
        length_at[shift] = (int32_t)length;
        found[(*count)++] = (pd_repeat){tokens[at + 1], (int32_t)length};
    }
    *repeats = found;
    return PD_OK;
}
