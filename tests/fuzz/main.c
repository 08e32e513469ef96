/* The libFuzzer harness of the core. scripts/fuzz builds and runs it. */
#include "input.h"

#include "kernels/blas.h"

/* In place of OpenBLAS, which the sanitizers cannot see into. */
float pd_blas_sum(const float *values, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += values[i];
    }
    return (float)sum;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    fuzz_input input = {.bytes = bytes, .left = size};
    const size_t flags = choose(&input, 256);
    if (flags % 32 == 2) {
        fuzz_model(&input);
        return 0;
    }
    if (flags % 32 == 6) {
        fuzz_stack(&input);
        return 0;
    }
    const bool beams = flags % 4 == 3;
    const size_t most = flags / 8 < 20 ? 140 : flags / 8 < 31 || beams ? 1100 : 9000;
    input.vocab = 1 + choose(&input, most);
    pd_scratch *scratch = pd_scratch_new(input.vocab);
    REQUIRE(scratch);
    scratch->kernels = flags & 4 ? &pd_kernels_portable : pd_kernels_available(0);
    (beams ? fuzz_beams : fuzz_sampler)(&input, scratch);
    pd_scratch_free(scratch);
    return 0;
}
