/* Reads the cases of case_file.py, draws each, and compares the token with the oracle's. */
#include "case_reader.h"
#include "check.h"
#include "decode/draw.h"

#define MAX_REPORTS 10
#define NO_TOKEN_LEFT (-1)
#define OTHER_ERROR (-2)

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
