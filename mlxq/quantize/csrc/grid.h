/* What the search and the error feedback share: rounding, and the shape of their work. */
#ifndef MLXQ_GRID_H
#define MLXQ_GRID_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Rows never interact, so the loops run LANES rows side by side and the compiler vectorizes
   across them. No sum crosses lanes: the result does not depend on the vector width. */
enum { LANES = 16, MAX_GROUP = 128 };
enum { ROWS = 64 }; /* the same for error feedback, whose chains of sums need more to overlap */
/* Unrolled first, the lanes are often left as scalars, or shuffled. */
#define EACH_LANE _Pragma("GCC unroll 1") for (int l = 0; l < LANES; l++)
/* Groups and ranks are multiples of TILE. A lane's sums stay in registers for that long. */
enum { TILE = 8 };
#define EACH_IN_TILE(k) _Pragma("GCC unroll 8") for (size_t k = 0; k < TILE; k++)
#define EACH_WEIGHT(size)                                 \
    for (size_t first = 0; first < (size); first += TILE) \
    EACH_LANE _Pragma("GCC unroll 8") for (size_t k = 0, i = first; k < TILE; k++, i++)
#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORIZED
#endif

typedef enum { STORE_FLOAT32, STORE_FLOAT16, STORE_BFLOAT16 } Storage;

/* The nearest integer from 0 to `top`; 0 for NaN. */
INLINE float nearest_code(float x, float top) {
    x = x > 0.0f ? x : 0.0f;
    x = x < top ? x : top;
    return (x + 12582912.0f) - 12582912.0f;
}

/* As in levels.py. */
typedef struct {
    float low, top, precision, least_step;
} Levels;

INLINE float nearest_level(float x, Levels levels) {
    x = x > levels.low ? x : levels.low;
    x = x < levels.top ? x : levels.top;
    uint32_t u;
    float step;
    memcpy(&u, &x, sizeof u);
    u &= 0x7f800000u;
    memcpy(&step, &u, sizeof u);
    step *= levels.precision;
    float shift = (step > levels.least_step ? step : levels.least_step) * 12582912.0f;
    return (x + shift) - shift;
}

INLINE float reciprocal(float x) { return x > 1e-30f || x < -1e-30f ? 1.0f / x : 0.0f; }

INLINE float drop_mantissa_bits(float x, int count) {
    uint32_t u;
    memcpy(&u, &x, sizeof u);
    u = (u + (1u << (count - 1)) - 1 + ((u >> count) & 1)) >> count << count;
    memcpy(&x, &u, sizeof u);
    return x;
}

/* The nearest finite value of the stored type. */
INLINE float stored(float x, Storage storage) {
    if (storage == STORE_FLOAT32) return x;
    if (storage == STORE_BFLOAT16) return drop_mantissa_bits(x, 16);
    if (x > -0x1p-14f && x < 0x1p-14f) return (x + 0.75f) - 0.75f; /* steps of 2^-24 */
    return drop_mantissa_bits(x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x, 13);
}

/* As in fallback_loops.py. */
enum { MAX_RANK = 256 };

typedef struct {
    const int32_t *order;
    const float *pivots, *spread, *gains, *directions;
    size_t columns, group, rank;
} Factor;

typedef struct {
    const float *trims, *scales;
    size_t trim_count, scale_count;
    int below, above, refits;
    Storage storage;
    Levels levels;
} Grids;

void round_groups(const float *weight, size_t rows, const Factor *factor, const Grids *grids,
                  float *codes, float *scales, float *biases);

/* Shapes are as in imatrix.py and error_feedback.py. */
void search_groups(const float *weight, const float *importance, size_t rows, size_t columns,
                   size_t group, float top, Storage storage, const float *trims, size_t trim_count,
                   int refits, uint8_t *codes, float *scales, float *biases);

void round_with_feedback(const float *values, const float *targets, const float *scales,
                         const float *biases, const float *spread, size_t count, size_t rows,
                         Levels levels, float *codes);

void descend_codes(const float *gradient, float *codes, const float *scales, const float *hessian,
                   size_t count, size_t rows, Levels levels);

#endif
