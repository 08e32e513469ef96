/* Where the end of a history has occurred before. */
#ifndef PD_REPEATS_H
#define PD_REPEATS_H

#include "decode/history.h"
#include "decode/scratch.h"

typedef struct {
    int32_t next;   /* the token that followed */
    int32_t length; /* how many of the history's last tokens came just before it */
} pd_repeat;

/* One repeat for each earlier occurrence of the last token from position `first` on, latest first,
 * with lengths of at most `longest`, which is positive. They lie in the scratch's spare memory. */
pd_status pd_find_repeats(pd_history *history, pd_scratch *scratch, size_t first, size_t longest,
                          pd_repeat **repeats, size_t *count);

#endif
