/* Tests the core without Python, on each instruction set that this build can run.
 *
 * Prints "ok NAME" or "FAILED NAME" for each test. `python -m tests.c` builds and runs it. */
#include <string.h>

#include "check.h"

static const pd_kernels *runnable(size_t index)
{
#ifdef EMULATE_AVX512
    static const pd_kernels *const emulated[] = {&pd_kernels_avx512, &pd_kernels_avx512_bf16, NULL};
    return emulated[index];
#else
    return pd_kernels_available(index);
#endif
}

static bool report(const pd_kernels *kernels, const char *name, bool passed)
{
    printf("%s %s: %s\n", passed ? "ok" : "FAILED", kernels->name, name);
    return passed;
}

static bool run_tests(const pd_kernels *kernels, const test *tests)
{
    bool passed = true;
    for (; tests->name; tests++) {
        passed &= report(kernels, tests->name, tests->run(kernels));
    }
    return passed;
}

static bool run_cases(const pd_kernels *kernels, const char *path)
{
    FILE *cases = fopen(path, "rb");
    CHECK(cases, "cannot open %s", path);
    bool passed = report(kernels, "beams_are_the_oracles", replay_beams(kernels, cases));
    passed &= report(kernels, "tokens_are_the_oracles", replay(kernels, cases));
    (void)fclose(cases);
    return passed;
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3) {
        puts("usage: core_tests CASES [INSTRUCTION_SET]");
        return 2;
    }
    (void)setvbuf(stdout, NULL, _IOLBF, 0); /* so that a crash loses no line */
    size_t tested = 0;
    bool passed = true;
    for (size_t i = 0; runnable(i); i++) {
        const pd_kernels *kernels = runnable(i);
        if (argc == 3 && strcmp(argv[2], kernels->name) != 0) {
            continue;
        }
        passed &= run_tests(kernels, exact_tests);
        passed &= run_tests(kernels, error_bound_tests);
        passed &= run_tests(kernels, model_tests);
        passed &= run_tests(kernels, stack_tests);
        passed &= run_tests(kernels, recurrent_tests);
        passed &= run_tests(kernels, growth_tests);
        passed &= run_tests(kernels, crowding_tests);
        passed &= run_cases(kernels, argv[1]);
        tested++;
    }
    return passed && tested ? 0 : 1;
}
