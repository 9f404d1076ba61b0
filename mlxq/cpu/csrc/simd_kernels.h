// Every kernel, built on the primitives of the file that includes this one. The order matters.
#include "simd_math.h"
#include "simd_rows.h"
#include "simd_weights.h"
#include "simd_rounding.h"
#include "simd_packed_tile.h"
#include "simd_float_tile.h"

#define KERNELS(name)                                                                     \
    {name, supported, sizeof(stream), norm, rope, activate, combine, softmax, delta_step, \
     round_group, weight_losses, round_panel, packed_tile, float_tile}
