// Integer dot products of a tile's codes with inputs rounded to 16 bits. Eight bits would be
// faster for long prompts, but they lose the small inputs that share a group with an outlier.

enum {
    STREAM_BITS = 8 * sizeof(stream),
    STEPS = STREAM_BITS,  // for each block: a stream of `bits` units holds this many codes
    LARGEST_INPUT = 127 * 256 + 127,  // it must split into two signed bytes
    PREFETCH_BYTES = 2048,
};

// Compared as integers, a NaN is the largest, and so reaches the output through the scale.
INLINE float largest_magnitude(const float *x, int count) {
    floats largest = {0};
    for (int i = 0; i < count; i += LANES) {
        floats size = magnitude(load(x + i));
        largest = choose((ints)size > (ints)largest, size, largest);
    }
    int32_t bits = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) bits = larger(bits, ((ints)largest)[lane]);
    return ((floats)(ints){bits})[0];
}

static void round_panel(const float *x, long columns, int group, const struct panel *panel) {
    for (int token = 0; token < panel->tokens; token++, x += columns) {
        for (long start = 0, index = 0; start < columns; start += group, index++) {
            float scale = largest_magnitude(x + start, group) / LARGEST_INPUT;
            floats inverse = splat(scale > 1e-36f ? 1 / scale : 0), sum = {0};
            for (long column = start; column < start + group; column += BLOCK) {
                words rounded[BLOCK / LANES];
                UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
                    floats value = load(x + column + v * LANES);
                    value = multiply_add(value, inverse, splat(ROUNDER));
                    rounded[v] = (words)value;
                    sum += value - ROUNDER;
                }
                store_block(rounded, panel->values + column * panel->tokens + token * BLOCK);
            }
            panel->groups[index * panel->tokens + token] =
                (struct rounding){scale, scale * total(sum)};
        }
    }
}

// Code number `step` of every stream. With a constant `bits` this is a shift and a mask.
INLINE streams codes_at(const char *block, int bits, int step) {
    int word = step * bits / STREAM_BITS, shift = step * bits % STREAM_BITS;
    streams codes = (streams)load(block + word * 4 * TILE) >> shift;
    if (shift + bits > STREAM_BITS)
        codes |= (streams)load(block + (word + 1) * 4 * TILE) << (STREAM_BITS - shift);
    if (shift + bits != STREAM_BITS) codes &= (stream)((1 << bits) - 1);
    return SIGNED_CODES && bits == 8 ? codes ^ 0x80 : codes;
}

// Adds one group's part to `vectors` vectors of rows, from `row` on, for every token.
INLINE void add_group(const char *group, enum float_type type, long blocks, const int16_t *inputs,
                      const struct rounding *rounding, float *restrict out, int row, int vectors,
                      int bits, int tokens) {
    dot sums[TILE_VECTORS][PANEL];
    UNROLL for (int v = 0; v < vectors; v++)
        UNROLL for (int t = 0; t < tokens; t++) sums[v][t] = (dot){0};
    do {
        UNROLL for (int step = 0; step < STEPS; step++) {
            streams codes[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++)
                codes[v] = codes_at(group + 4 * (row + v * LANES), bits, step);
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[v][t] = dot_step(sums[v][t], codes[v], inputs + t * BLOCK, step);
        }
        if (row == 0)
            UNROLL for (int line = 0; line <= bits; line++)
                __builtin_prefetch(group + PREFETCH_BYTES + 64 * line);
        group += bits * 4 * TILE;
        inputs += tokens * BLOCK;
    } while (--blocks);
    UNROLL for (int v = 0; v < vectors; v++, row += LANES) {
        floats scale = load_typed(group, row, type), bias = load_typed(group, TILE + row, type);
        if (SIGNED_CODES && bits == 8) bias = multiply_add(scale, splat(128), bias);
        UNROLL for (int t = 0; t < tokens; t++) {
            floats dots = __builtin_convertvector(dot_total(sums[v][t]), floats);
            floats sum = multiply_add(bias, splat(rounding[t].sum), load(out + t * TILE + row));
            store(out + t * TILE + row, multiply_add(dots, scale * rounding[t].scale, sum));
        }
    }
}

INLINE void packed_tile_of(const struct matrix *matrix, const char *tile, const struct panel *panel,
                           float *restrict out, int bits, int tokens) {
    // With few tokens, several vectors of rows at once keep the multipliers busy.
    const int vectors = smaller(TILE_VECTORS, tokens <= 2 ? 4 : tokens <= 4 ? 2 : 1);
    const enum float_type type = matrix->type;
    const long blocks = matrix->group / BLOCK;
    const long group_bytes = TILE * (blocks * bits * 4 + 2 * float_bytes(type));
    const int16_t *inputs = panel->values, *end = inputs + tokens * matrix->columns;
    const struct rounding *rounding = panel->groups;
    memset(out, 0, tokens * TILE * sizeof *out);
    for (; inputs < end; tile += group_bytes, inputs += blocks * tokens * BLOCK, rounding += tokens)
        for (int row = 0; row < TILE; row += vectors * LANES)
            add_group(tile, type, blocks, inputs, rounding, out, row, vectors, bits, tokens);
}

// The switches turn both counts into constants, so that the sums stay in registers.
INLINE void packed_tile_at(const struct matrix *matrix, const char *tile, const struct panel *panel,
                           float *out, int bits) {
#define CASE(tokens) case tokens: packed_tile_of(matrix, tile, panel, out, bits, tokens); break;
    switch (panel->tokens) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
#undef CASE
}

static void packed_tile(const struct matrix *matrix, const char *tile, const struct panel *panel,
                        float *out) {
#define CASE(bits) case bits: packed_tile_at(matrix, tile, panel, out, bits); break;
    switch (matrix->bits) { CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(8) }
#undef CASE
}
