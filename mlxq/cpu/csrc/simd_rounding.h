// Rounds the inputs of a product with packed weights to 16 bits, under a scale for each group.
// Eight bits would be faster for long prompts, but they add a KL of 0.007 to a model of 1.7B.

enum {
    STREAM_BITS = 8 * sizeof(stream),
    STEPS = STREAM_BITS,  // for each block: a stream of `bits` units holds this many codes
    LARGEST_INPUT = 127 * 256 + 127,  // it must split into two signed bytes
};

// Compared as integers, a NaN is the largest, and so reaches the output through the scale.
INLINE float largest_magnitude(const float *x, int count) {
    floats largest = {0};
    for (int i = 0; i < count; i += LANES) {
        floats size = magnitude(load(x + i));
        largest = choose((ints)size > (ints)largest, size, largest);
    }
    int32_t lanes[LANES], bits = 0;
    memcpy(lanes, &largest, sizeof lanes);
    for (int lane = 0; lane < LANES; lane++) bits = lanes[lane] > bits ? lanes[lane] : bits;
    return ((floats)(ints){bits})[0];
}

// Where a group is half a block, each half has streams of its own, as in tiling.c.
INLINE void store_half_blocks(const words *rounded, int16_t *out) {
    enum { RUN = STEPS / 2, RUNS = BLOCK / RUN };
    words moved[BLOCK / LANES];
    UNROLL for (int run = 0; run < RUNS; run++)
        memcpy((char *)moved + 4 * RUN * (run % (RUNS / 2) * 2 + run / (RUNS / 2)),
               (const char *)rounded + 4 * RUN * run, 4 * RUN);
    store_block(moved, out);
}

static void round_panel(const float *const *rows, long columns, int group,
                        const struct panel *panel) {
    const int tokens = panel->tokens;
    words rounded[BLOCK / LANES];
    for (int token = 0; token < tokens; token++) {
        const float *x = rows[token];
        struct rounding *rounding = panel->groups + token;
        for (size_t start = 0; start < (size_t)columns; start += group, rounding += tokens) {
            float scale = largest_magnitude(x + start, group) / LARGEST_INPUT;
            floats inverse = splat(scale > 1e-36f ? 1 / scale : 0), sum = {0};
            for (size_t column = start; column < start + group; column += LANES) {
                floats value = multiply_add(load(x + column), inverse, splat(ROUNDER));
                rounded[column % BLOCK / LANES] = (words)value;
                sum += value - ROUNDER;
                if ((column + LANES) % BLOCK) continue;
                int16_t *block = panel->values + (column / BLOCK * tokens + token) * BLOCK;
                if (group < BLOCK) store_half_blocks(rounded, block);
                else store_block(rounded, block);
            }
            *rounding = (struct rounding){scale, scale * total(sum)};
        }
    }
}
