/* The best few of many items, in a binary heap with the worst of them on top. */
#ifndef PD_HEAP_H
#define PD_HEAP_H

#include <stddef.h>

/* Adds an item. If the heap is full, that takes the place of the worst, which it must beat.
 * `beats` takes two pointers. */
#define PD_HEAP_OFFER(heap, count, capacity, item, beats)                                          \
    do {                                                                                           \
        size_t at = 0;                                                                             \
        if ((count) < (capacity)) {                                                                \
            for (at = (count)++; at > 0 && beats(&(heap)[(at - 1) / 2], &(item));                  \
                 at = (at - 1) / 2) {                                                              \
                (heap)[at] = (heap)[(at - 1) / 2];                                                 \
            }                                                                                      \
        } else {                                                                                   \
            for (size_t child = 1; child < (count); at = child, child = 2 * at + 1) {              \
                child += child + 1 < (count) && beats(&(heap)[child], &(heap)[child + 1]);         \
                if (!beats(&(item), &(heap)[child])) {                                             \
                    break;                                                                         \
                }                                                                                  \
                (heap)[at] = (heap)[child];                                                        \
            }                                                                                      \
        }                                                                                          \
        (heap)[at] = (item);                                                                       \
    } while (0)

#endif
