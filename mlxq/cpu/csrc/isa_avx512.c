// The primitives for x86 with AVX-512 and its dot products of bytes, VNNI.
#include "isa.h"

#ifdef HAVE_X86
#include <immintrin.h>

static bool supported(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vnni");
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,avx512vnni,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,avx512vnni,fma")
#pragma GCC optimize("no-tree-coalesce-vars")  // or it copies every sum at every block
#endif

#define LANES 16
typedef uint8_t stream;
enum { SIGNED_CODES = false };
#include "simd_types.h"

INLINE floats splat(float x) { return _mm512_set1_ps(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE words load_bytes(const void *p) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
INLINE words load_shorts(const void *p) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}

INLINE streams fp4_levels(streams codes) {
    __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)FP4_LEVELS));
    return (streams)_mm512_shuffle_epi8(table, (__m512i)codes);
}

// The instruction multiplies bytes, so each input is split as 256 * high + low.
typedef struct {
    ints low, high;
} dot;

// Step k of a block holds the low bytes of columns k, k + 8, k + 16 and k + 24, then the high.
INLINE void store_block(const words *rounded, int16_t *out) {
    const ints pairs = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
    const words shifts = {0, 8, 0, 8, 0, 8, 0, 8, 0, 8, 0, 8, 0, 8, 0, 8}, carries = shifts * 16;
    words steps = {0};
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        __m512i from = (__m512i)(pairs + quarter % 2 * 8);
        words values = (words)_mm512_permutexvar_epi32(from, (__m512i)rounded[quarter / 2]);
        steps |= ((values + carries) >> shifts & 0xff) << 8 * quarter;
    }
    memcpy(out, &steps, sizeof steps);
}

// In assembly, as gcc copies the sum and the broadcast through other registers.
INLINE ints add_products(ints sum, streams codes, const int16_t *inputs) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0"
            : "+v"(sum)
            : "v"(codes), "m"(*(const int16_t(*)[2])inputs));
    return sum;
}

INLINE dot dot_step(dot sum, streams codes, const int16_t *block, int step) {
    return (dot){add_products(sum.low, codes, block + 4 * step),
                 add_products(sum.high, codes, block + 4 * step + 2)};
}

INLINE ints dot_total(dot sum) { return sum.high * 256 + sum.low; }

#include "simd_kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const struct isa isa_avx512 = KERNELS("AVX-512 VNNI");
#endif
