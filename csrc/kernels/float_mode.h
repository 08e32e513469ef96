/* Other libraries can set a thread to treat subnormal numbers as zero (torch.set_flush_denormal). A
 * token must not depend on that, nor on which thread drew it. */
#ifndef PD_FLOAT_MODE_H
#define PD_FLOAT_MODE_H

#include <stdint.h>

typedef uint64_t pd_float_mode;

#if defined(__x86_64__)
#include <xmmintrin.h>
#define PD_FLUSH_BITS ((pd_float_mode)0x8040)
#define PD_READ_MODE(mode) (mode) = _mm_getcsr()
#define PD_WRITE_MODE(mode) _mm_setcsr((unsigned)(mode))
#elif defined(__aarch64__)
#define PD_FLUSH_BITS ((pd_float_mode)1 << 24)
#define PD_READ_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define PD_WRITE_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode))
#else
#define PD_FLUSH_BITS ((pd_float_mode)0)
#define PD_READ_MODE(mode) (mode) = 0
#define PD_WRITE_MODE(mode) (void)(mode)
#endif

/* Returns the mode to restore. */
static inline pd_float_mode pd_keep_subnormals(void)
{
    pd_float_mode mode;
    PD_READ_MODE(mode);
    if (mode & PD_FLUSH_BITS) {
        PD_WRITE_MODE(mode & ~PD_FLUSH_BITS);
    }
    return mode;
}

/* For a loop that would be slow on subnormals. Returns the mode to set again. */
static inline pd_float_mode pd_flush_subnormals(void)
{
    pd_float_mode mode;
    PD_READ_MODE(mode);
    PD_WRITE_MODE(mode | PD_FLUSH_BITS);
    return mode;
}

static inline void pd_set_float_mode(pd_float_mode mode)
{
    PD_WRITE_MODE(mode);
}

static inline void pd_restore_float_mode(pd_float_mode mode)
{
    if (mode & PD_FLUSH_BITS) {
        PD_WRITE_MODE(mode);
    }
}

#endif
