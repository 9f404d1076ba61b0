// Integer dot products of a tile's codes with rounded inputs.

// A `packing` is the bits of affine codes, or one of these.
enum { MXFP4 = 9, NVFP4 };

enum { PREFETCH_BYTES = 2048 };

INLINE int bits_of(int packing) { return packing >= MXFP4 ? 4 : packing; }

// Code number `step` of every stream. With a constant packing this is a shift and a mask.
INLINE streams codes_at(const char *block, int packing, int step) {
    typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));  // x86 cannot shift bytes
    const int bits = bits_of(packing), word = step * bits / STREAM_BITS;
    const int shift = step * bits % STREAM_BITS, first_bits = smaller(bits, STREAM_BITS - shift);
    const stream mask = (1 << bits) - 1, first_mask = (1 << first_bits) - 1;
    streams codes = (streams)load(block + word * 4 * TILE);
    if (packing >= MXFP4) {  // looked up a byte at a time, so in a wider stream two steps share it
        const streams levels = fp4_levels((streams)((shorts)codes >> shift % 8 & 0x0f0f));
        return shift < 8 ? levels & 0xff : levels >> shift / 8 * 8;
    }
    if (LANES < 16 && shift + bits >= STREAM_BITS) codes >>= shift;
    else codes = (streams)((shorts)codes >> shift) & first_mask;
    if (first_bits < bits) {
        shorts rest = (shorts)load(block + (word + 1) * 4 * TILE) << first_bits;
        codes |= (streams)rest & (stream)(mask - first_mask);
    }
    return SIGNED_CODES && bits == 8 ? codes ^ 0x80 : codes;
}

// A weight is scale * code + bias, with the code as `codes_at` gives it.
struct grid {
    floats scale, bias;
};

INLINE struct grid grid_at(const char *grids, enum float_type type, int packing, int row) {
    if (packing >= MXFP4) {
        floats scale = packing == MXFP4 ? load_e8m0(grids + row) : load_e4m3(grids + row);
        return (struct grid){scale * 0.5f, scale * -6.f};
    }
    floats scale = load_typed(grids, row, type), bias = load_typed(grids, TILE + row, type);
    if (SIGNED_CODES && packing == 8) bias = multiply_add(scale, splat(128), bias);
    return (struct grid){scale, bias};
}

// Adds one group's part to `vectors` vectors of rows, from `row` on, for every token.
INLINE void add_group(const char *group, enum float_type type, long blocks, const int16_t *inputs,
                      const struct rounding *rounding, float *restrict out, int row, int vectors,
                      int packing, int tokens) {
    const int steps = packing == NVFP4 ? STEPS / 2 : STEPS;
    const int lines = bits_of(packing) * steps / STEPS;
    dot sums[TILE_VECTORS][PANEL];
    UNROLL for (int v = 0; v < vectors; v++)
        UNROLL for (int t = 0; t < tokens; t++) sums[v][t] = (dot){0};
    do {
        UNROLL for (int step = 0; step < steps; step++) {
            streams codes[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++)
                codes[v] = codes_at(group + 4 * (row + v * LANES), packing, step);
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[v][t] = dot_step(sums[v][t], codes[v], inputs + t * BLOCK, step);
        }
        if (row == 0)
            UNROLL for (int line = 0; line <= lines; line++)
                __builtin_prefetch(group + PREFETCH_BYTES + 64 * line);
        group += lines * 4 * TILE;
        inputs += tokens * BLOCK;
    } while (--blocks);
    UNROLL for (int v = 0; v < vectors; v++, row += LANES) {
        const struct grid grid = grid_at(group, type, packing, row);
        UNROLL for (int t = 0; t < tokens; t++) {
            floats dots = __builtin_convertvector(dot_total(sums[v][t]), floats);
            float *so_far = out + t * TILE + row;
            floats sum = multiply_add(grid.bias, splat(rounding[t].sum), load(so_far));
            store(so_far, multiply_add(dots, grid.scale * rounding[t].scale, sum));
        }
    }
}

INLINE void packed_tile_of(const struct matrix *matrix, const char *tile, const struct panel *panel,
                           float *restrict out, int packing, int tokens) {
    // With few tokens, several vectors of rows at once keep the multipliers busy.
    const int vectors = smaller(TILE_VECTORS, tokens <= 2 ? 4 : tokens <= 4 ? 2 : 1);
    const enum float_type type = matrix->type;
    const long blocks = packing >= MXFP4 ? 1 : matrix->group / BLOCK, bytes = group_bytes(matrix);
    const int16_t *inputs = panel->values, *end = inputs + tokens * matrix->columns;
    const struct rounding *rounding = panel->groups;
    _Alignas(64) float sums[PANEL * TILE];
    memset(sums, 0, tokens * TILE * sizeof *sums);
    for (; inputs < end; inputs += blocks * tokens * BLOCK)
        for (int half = 0; half <= (packing == NVFP4); half++, tile += bytes, rounding += tokens)
            for (int row = 0; row < TILE; row += vectors * LANES)
                add_group(tile, type, blocks, inputs + half * BLOCK / 2, rounding, sums, row,
                          vectors, packing, tokens);
    memcpy(out, sums, tokens * TILE * sizeof *sums);
}

// The switches turn the packing and the count into constants, so that the sums stay in registers.
INLINE void packed_tile_as(const struct matrix *matrix, const char *tile, const struct panel *panel,
                           float *out, int packing) {
#define CASE(tokens) case tokens: packed_tile_of(matrix, tile, panel, out, packing, tokens); break;
    switch (panel->tokens) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
#undef CASE
}

static void packed_tile(const struct matrix *matrix, const char *tile, const struct panel *panel,
                        float *out) {
#define CASE(packing) case packing: packed_tile_as(matrix, tile, panel, out, packing); break;
    switch (matrix->type == E8M0 ? MXFP4 : matrix->type == E4M3 ? NVFP4 : matrix->bits) {
        CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(8) CASE(MXFP4) CASE(NVFP4)
    }
#undef CASE
}
