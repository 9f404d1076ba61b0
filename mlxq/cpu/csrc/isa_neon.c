// The primitives for 64-bit Arm with the dot-product instructions.
#include "isa.h"

#ifdef HAVE_NEON

#if defined(__ARM_FEATURE_DOTPROD)
static bool supported(void) { return true; }
#elif defined(__linux__)
#include <sys/auxv.h>
static bool supported(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#else
static bool supported(void) { return false; }
#endif

#ifndef __ARM_FEATURE_DOTPROD
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
#include <arm_neon.h>

#define LANES 4
typedef uint8_t stream;
enum { SIGNED_CODES = true };
#include "simd_types.h"

INLINE floats splat(float x) { return vdupq_n_f32(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats load_halves(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE words load_shorts(const void *p) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }

INLINE words load_bytes(const void *p) {
    uint32_t four;
    memcpy(&four, p, sizeof four);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

INLINE streams fp4_levels(streams codes) { return vqtbl1q_u8(vld1q_u8(FP4_LEVELS), codes); }

// The instruction multiplies bytes, so each input is split as 256 * high + low.
typedef struct {
    ints low, high;
} dot;

// Step k of a block holds the low bytes of columns k, k + 8, k + 16 and k + 24, then the high.
INLINE void store_block(const words *rounded, int16_t *out) {
    for (int half = 0; half < 2; half++) {
        words low = {0}, high = {0};
        for (int quarter = 0; quarter < 4; quarter++) {
            words values = rounded[2 * quarter + half];
            low |= (values & 0xff) << 8 * quarter;
            high |= ((values + 128) >> 8 & 0xff) << 8 * quarter;
        }
        words steps[2] = {vzip1q_u32(low, high), vzip2q_u32(low, high)};
        memcpy(out + half * BLOCK / 2, steps, sizeof steps);
    }
}

INLINE dot dot_step(dot sum, streams codes, const int16_t *block, int step) {
    int8x8_t bytes = vld1_s8((const int8_t *)block + 8 * step);
    return (dot){vdotq_lane_s32(sum.low, (int8x16_t)codes, bytes, 0),
                 vdotq_lane_s32(sum.high, (int8x16_t)codes, bytes, 1)};
}

INLINE ints dot_total(dot sum) { return sum.high * 256 + sum.low; }

#include "simd_kernels.h"

const struct isa isa_neon = KERNELS("NEON");
#endif
