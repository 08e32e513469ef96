/* The kernels, written once. An instruction set includes this after its vector operations. */
#include "kernels/compare.h"
#include "kernels/exp.h"
#include "kernels/noise.h"
#include "kernels/scan.h"
/* Each of these builds on those before it. */
#include "kernels/dots.h"
#include "kernels/tiles.h"
#include "kernels/wide_exp.h"

#include "kernels/bytes.h"
#include "kernels/lanewise.h"
#include "kernels/nibbles.h"
#include "kernels/recurrent.h"

#define KERNEL_TABLE(isa) KERNEL_TABLE_WITH(isa, pack, dots)
#define KERNEL_TABLE_WITH(isa, pack_kernel, dots_kernel)                                           \
    {                                                                                              \
        .name = (isa),                                                                             \
        .scan = scan,                                                                              \
        .load = load,                                                                              \
        .shift = shift,                                                                            \
        .guide = guide,                                                                            \
        .max = largest,                                                                            \
        .at_least = at_least,                                                                      \
        .count = count_at_least,                                                                   \
        .select = select_between,                                                                  \
        .words = words,                                                                            \
        .bounds = bounds,                                                                          \
        .mass = mass,                                                                              \
        .rough_mass = rough_mass,                                                                  \
        .sides = sides,                                                                            \
        .powers = powers,                                                                          \
        .rough_powers = rough_powers,                                                              \
        .near_moments = near_moments,                                                              \
        .steady_mass = steady_mass,                                                                \
        .exp = exp_floats,                                                                         \
        .moments = moments,                                                                        \
        .total = total_weight,                                                                     \
        .weights = weights,                                                                        \
        .spread = spread,                                                                          \
        .widen = widen,                                                                            \
        .widen_each = widen_each,                                                                  \
        .narrow = narrow,                                                                          \
        .pack = (pack_kernel),                                                                     \
        .dots = (dots_kernel),                                                                     \
        .mix = mix,                                                                                \
        .to_bytes = to_bytes,                                                                      \
        .estimate = estimate,                                                                      \
        .to_nibbles = to_nibbles,                                                                  \
        .to_groups = to_groups,                                                                    \
        .nibble_dots = nibble_dots,                                                                \
        .gelu = gelu,                                                                              \
        .sigmoid = sigmoid,                                                                        \
        .softplus = softplus,                                                                      \
        .tanh = tanh_floats,                                                                       \
        .gate = gate,                                                                              \
        .scores = scores,                                                                          \
        .soften = soften,                                                                          \
        .convolve = convolve,                                                                      \
        .recur = recur,                                                                            \
    }
