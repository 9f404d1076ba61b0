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

INLINE words load_bytes(const void *p) {
    const uint8_t *bytes = p;
    return (words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE streams fp4_levels(streams codes) {
    for (int i = 0; i < 2 * LANES; i++)
        codes[i] = FP4_LEVELS[codes[i] & 0xff] | FP4_LEVELS[codes[i] >> 8] << 8;
    return codes;
}

typedef floats dot;

// Step k of a block holds columns k and k + 16.
INLINE void store_block(const words *rounded, int16_t *out) {
    for (int column = 0; column < BLOCK; column++)
        out[column % 16 * 2 + column / 16] = (int16_t)rounded[column / LANES][column % LANES];
}

// In floats, as 32-bit integer products are slow or missing on older processors.
INLINE dot dot_step(dot sum, streams codes, const int16_t *block, int step) {
    floats first = __builtin_convertvector((ints)codes & 0xffff, floats);
    floats second = __builtin_convertvector((ints)codes >> 16, floats);
    return sum + multiply_add(first, splat(block[2 * step]), second * splat(block[2 * step + 1]));
}

INLINE ints dot_total(dot sum) { return __builtin_convertvector(sum, ints); }

#include "simd_kernels.h"

const struct isa isa_portable = KERNELS("portable C");
