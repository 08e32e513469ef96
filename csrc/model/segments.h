/* How a row of tokens from many sequences carries recurrent states, which lie in one pool. */
#ifndef PD_SEGMENTS_H
#define PD_SEGMENTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* As a source, before a sequence's first token: all zeros. */
#define PD_NO_STATE (-1)

/* Segment s is the tokens before `ends[s]` that no earlier one has. It starts from the state
 * `sources[s]`, and leaves its own in `targets[s]`, which may be the same. A task takes its part of
 * every segment in turn, so one may start from what an earlier one left. */
typedef struct {
    const int32_t *ends, *sources, *targets;
    size_t count;
} pd_segments;

static inline size_t pd_segment_start(pd_segments segments, size_t segment)
{
    return segment ? (size_t)segments.ends[segment - 1] : 0;
}

/* Whether they cover so many tokens, none is empty, and a pool of so many states has theirs. */
static inline bool pd_segments_fit(pd_segments segments, size_t tokens, size_t capacity)
{
    int32_t start = 0;
    for (size_t s = 0; s < segments.count; s++) {
        const int32_t source = segments.sources[s];
        const int32_t target = segments.targets[s];
        const bool has_source = source == PD_NO_STATE || (source >= 0 && (size_t)source < capacity);
        if (segments.ends[s] <= start || !has_source || target < 0 || (size_t)target >= capacity) {
            return false;
        }
        start = segments.ends[s];
    }
    return (size_t)start == tokens;
}

#endif
