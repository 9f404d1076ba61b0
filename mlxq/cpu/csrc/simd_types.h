// Vectors of LANES 32-bit lanes. Each isa_*.c includes this, defines its primitives on these
// types, and then includes simd_kernels.h.

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef stream streams __attribute__((vector_size(4 * LANES)));

enum { TILE_VECTORS = TILE / LANES };

#if defined(ROLLED_LOOPS)
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
