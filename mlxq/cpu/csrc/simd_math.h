// Loads, stores, reductions and the exponential.

// Added to a float under 2^22, this rounds it and leaves the integer in the low bits.
#define ROUNDER 0x1.8p23f

INLINE floats load(const void *p) {
    floats x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void store(float *p, floats x) { memcpy(p, &x, sizeof x); }

// For the end of a row: `left` floats remain, and missing lanes read as zero.
INLINE floats load_some(const float *p, long left) {
    if (left >= LANES) return load(p);
    float lanes[LANES] = {0};
    memcpy(lanes, p, left * sizeof *p);
    return load(lanes);
}

INLINE void store_some(float *p, long left, floats x) {
    if (left >= LANES) {
        store(p, x);
        return;
    }
    float lanes[LANES];
    store(lanes, x);
    memcpy(p, lanes, left * sizeof *p);
}

INLINE floats load_typed(const char *p, long index, enum float_type type) {
    if (type == FLOAT16) return load_halves(p + 2 * index);
    return type == BFLOAT16 ? (floats)(load_shorts(p + 2 * index) << 16) : load(p + 4 * index);
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats load_e8m0(const void *p) { return (floats)(load_bytes(p) << 23); }

// Its subnormals are common, and are kept from becoming float32's, which are slow.
INLINE floats load_e4m3(const void *p) {
    words byte = load_bytes(p);
    ints size = (ints)byte & 0x7f;
    floats small = __builtin_convertvector(size, floats) * 0x1p-9f;
    floats value = choose(size < 8, small, (floats)((size << 20) + (120 << 23)));
    return (floats)((words)value | (byte & 0x80) << 24);
}

INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

INLINE float total(floats x) {
    quad quads[LANES / 4];
    memcpy(quads, &x, sizeof x);
    UNROLL for (int i = 1; i < LANES / 4; i++) quads[0] += quads[i];
    return (quads[0][0] + quads[0][1]) + (quads[0][2] + quads[0][3]);
}

// Within 2e-7 of exp(x); exactly 0 below -87 and infinite above 88.
INLINE floats exponential(floats x) {
    floats rounded = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
    floats rest = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    floats series = splat(1 / 5040.f);
    UNROLL for (int term = 0; term < 7; term++)
        series = multiply_add(series, rest, splat(taylor[term]));
    floats result = series * (floats)(((words)rounded + 127) << 23);
    return choose(x < -87.f, splat(0), choose(x > 88.f, splat(INFINITY), result));
}
