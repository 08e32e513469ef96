/* How the core reports that a row could not be decoded. */
#ifndef PD_STATUS_H
#define PD_STATUS_H

#include <stdint.h>

#define PD_MAX_VOCAB ((size_t)1 << 24)
#define PD_MAX_HISTORY ((size_t)1 << 24)

/* With the name by which the Python layer finds the message. */
#define PD_STATUSES(X)                                                                             \
    X(PD_OK, "ok")                                                                                 \
    X(PD_NO_MEMORY, "no_memory")                                                                   \
    X(PD_STOPPED, "stopped") /* by a user's stage */                                               \
    X(PD_NAN, "nan")                                                                               \
    X(PD_INFINITE, "infinite")                                                                     \
    X(PD_EMPTY, "empty")                                                                           \
    X(PD_BAD_TOKEN, "bad_token")                                                                   \
    X(PD_TOO_LONG, "too_long")

#define PD_STATUS_ENUM(status, name) status,
typedef enum {
    PD_STATUSES(PD_STATUS_ENUM)
} pd_status;

typedef struct {
    pd_status status;
    int32_t token;     /* the token at fault, if there is one */
    const char *cause; /* the setting or argument at fault, if there is one */
} pd_outcome;

#define PD_SUCCESS ((pd_outcome){.status = PD_OK})

static inline pd_outcome pd_outcome_of(pd_status status)
{
    return (pd_outcome){.status = status};
}

#endif
