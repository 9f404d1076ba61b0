// The primitives for any little-endian processor, in the compiler's own vector types.
#include "isa.h"

static bool supported(void) { return true; }

#define LANES 4
#define ROLLED_LOOPS 1  // unrolling gains little here, and takes long to compile
typedef uint16_t stream;
enum { SIGNED_CODES = false };
#include "simd_types.h"

INLINE floats splat(float x) { return (floats){x, x, x, x}; }
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

INLINE words load_shorts(const void *p) {
    uint16_t shorts[LANES];
    memcpy(shorts, p, sizeof shorts);
    return (words){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE floats load_halves(const void *p) {
    words half = load_shorts(p), magnitude = half & 0x7fff;
    words finite = (words)((floats)(magnitude << 13) * 0x1p112f);
    return (floats)(finite | ((words)(magnitude >= 0x7c00) & 0x7f800000) | (half & 0x8000) << 16);
}

typedef floats dot;

INLINE void store_block(const words *rounded, int16_t *out) {
    for (int column = 0; column < BLOCK; column++)
        out[column] = (int16_t)rounded[column / LANES][column % LANES];
}

// In floats, as 32-bit integer products are slow or missing on older processors.
INLINE dot dot_step(dot sum, streams codes, const int16_t *block, int step) {
    floats first = __builtin_convertvector((ints)codes & 0xffff, floats);
    floats second = __builtin_convertvector((ints)codes >> 16, floats);
    return sum + multiply_add(first, splat(block[step]), second * splat(block[step + BLOCK / 2]));
}

INLINE ints dot_total(dot sum) { return __builtin_convertvector(sum, ints); }

#include "simd_kernels.h"

const struct isa isa_portable = KERNELS("portable C");
