// The primitives for x86 with AVX2, FMA and F16C.
#include "isa.h"

#ifdef HAVE_X86
#include <immintrin.h>

// Every processor with these two has F16C.
static bool supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
typedef uint16_t stream;
enum { SIGNED_CODES = false };
#include "simd_types.h"

INLINE floats splat(float x) { return _mm256_set1_ps(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE words load_shorts(const void *p) { return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE words load_bytes(const void *p) { return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(p)); }

INLINE streams fp4_levels(streams codes) {
    __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)FP4_LEVELS));
    return (streams)_mm256_shuffle_epi8(table, (__m256i)codes);
}

typedef ints dot;

// Step k of a block holds columns k and k + 16.
INLINE void store_block(const words *rounded, int16_t *out) {
    for (int half = 0; half < 2; half++) {
        words pairs = (rounded[half] & 0xffff) | rounded[half + 2] << 16;
        memcpy(out + half * 2 * LANES, &pairs, sizeof pairs);
    }
}

INLINE dot dot_step(dot sum, streams codes, const int16_t *block, int step) {
    float pair;  // as a float, its broadcast takes no arithmetic unit
    memcpy(&pair, block + 2 * step, sizeof pair);
    sum += (ints)_mm256_madd_epi16((__m256i)codes, (__m256i)splat(pair));
    __asm__("" : "+x"(sum));  // or the compiler reorders the additions and runs out of registers
    return sum;
}

INLINE ints dot_total(dot sum) { return sum; }

#include "simd_kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const struct isa isa_avx2 = KERNELS("AVX2");
#endif
