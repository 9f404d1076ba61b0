// out[tokens][TILE] = x[tokens][depth] @ tile[depth][TILE], for weights, keys and values alike.

INLINE void float_tile_of(const char *tile, enum float_type type, long depth, const float *x,
                          long x_stride, int tokens, float *out, long out_stride) {
    floats sums[FLOAT_PANEL][TILE_VECTORS];
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[t][v] = splat(0);
    for (long k = 0; k < depth; k++, tile += TILE * float_bytes(type)) {
        if (tokens < FLOAT_PANEL) __builtin_prefetch(tile + PREFETCH_BYTES);
        floats row[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) row[v] = load_typed(tile, v * LANES, type);
        UNROLL for (int t = 0; t < tokens; t++) {
            floats input = splat(x[t * x_stride + k]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                sums[t][v] = multiply_add(row[v], input, sums[t][v]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            store(out + t * out_stride + v * LANES, sums[t][v]);
}

INLINE void float_tile_in(const char *tile, enum float_type type, long depth, const float *x,
                          long x_stride, int tokens, float *out, long out_stride) {
#define CASE(n) case n: float_tile_of(tile, type, depth, x, x_stride, n, out, out_stride); break;
    switch (tokens) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
#undef CASE
}

static void float_tile(const char *tile, enum float_type type, long depth, const float *x,
                       long x_stride, int tokens, float *out, long out_stride) {
#define CASE(t) case t: float_tile_in(tile, t, depth, x, x_stride, tokens, out, out_stride); break;
    switch (type) { CASE(FLOAT32) CASE(FLOAT16) CASE(BFLOAT16) default: break; }
#undef CASE
}
