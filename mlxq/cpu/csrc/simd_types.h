// Vectors of LANES 32-bit lanes. Each isa_*.c includes this, defines its primitives on these
// types, and then includes simd_kernels.h.

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef stream streams __attribute__((vector_size(4 * LANES)));

enum { TILE_VECTORS = TILE / LANES };

// For each four-bit float x, 2 * (x + 6): an unsigned integer, like an affine code.
static const uint8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

#if defined(ROLLED_LOOPS)
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
