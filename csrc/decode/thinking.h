/* The thinking budget: which token, if any, is forced so as to close a section. */
#ifndef PD_THINKING_H
#define PD_THINKING_H

#include "decode/row.h"

/* No token or one. */
pd_tokens pd_thinking_forced(pd_row *row);

#endif
