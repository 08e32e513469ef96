/* Reads what case_file.py writes. A damaged file ends the program. */
#ifndef PD_CASE_READER_H
#define PD_CASE_READER_H

#include <stdio.h>
#include <stdlib.h>

#include "decode/row.h"
#include "decode/view.h"

static inline void require(bool condition, const char *problem)
{
    if (!condition) {
        printf("cannot replay: %s\n", problem);
        exit(2);
    }
}

void read_bytes(FILE *file, void *to, size_t size);
uint64_t read_integer(FILE *file);
void *read_list(FILE *file, size_t item_size, size_t *count);
pd_tokens read_tokens(FILE *file);
void read_settings(FILE *file, pd_settings *settings);
pd_mask read_mask(FILE *file);
pd_row read_row(FILE *file, const pd_settings *settings);

#endif
