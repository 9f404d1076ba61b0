#include "multiply.h"

#include <stdlib.h>

#include "pool.h"
#include "tiling.h"

// Products whose matrices have the same group size, and so can share rounded inputs.
struct batch {
    const float *x;
    long tokens, columns, groups;
    int group;
    const struct product *products;
    int16_t *values;
    struct rounding *roundings;
};

static struct panel panel_from(const struct batch *batch, long token) {
    return (struct panel){smaller(PANEL, batch->tokens - token),
                          batch->values + token * batch->columns,
                          batch->roundings + token * batch->groups};
}

static void round_inputs(const void *context, long index, void *scratch) {
    const struct batch *batch = context;
    struct panel panel = panel_from(batch, index * PANEL);
    isa->round_panel(batch->x + index * PANEL * batch->columns, batch->columns, batch->group,
                     &panel);
}

INLINE void write_rows(const struct product *product, float *restrict sums, long token, long row,
                       long count) {
    const float *bias = product->matrix->bias;
    float *out = product->out + token * product->matrix->rows + row;
    if (bias)
        for (long i = 0; i < count; i++) sums[i] += bias[row + i];
    if (product->add)
        for (long i = 0; i < count; i++) sums[i] += out[i];
    memcpy(out, sums, count * sizeof *out);
}

// The tile stays in the cache while every token goes through it.
static void multiply_tile(const void *context, long index, void *scratch) {
    const struct batch *batch = context;
    const struct product *product = batch->products;
    for (; index * TILE >= product->matrix->rows; product++)
        index -= pieces(product->matrix->rows, TILE);
    const struct matrix *matrix = product->matrix;
    const char *tile = matrix->data + index * tile_bytes(matrix);
    const long row = index * TILE, step = matrix->bits ? PANEL : FLOAT_PANEL;
    _Alignas(64) float sums[PANEL * TILE];
    for (long token = 0; token < batch->tokens; token += step) {
        int tokens = smaller(step, batch->tokens - token);
        for (int t = 0; t < tokens; t++)
            __builtin_prefetch(product->out + (token + t) * matrix->rows + row, 1);
        if (matrix->bits) {
            struct panel panel = panel_from(batch, token);
            isa->packed_tile(matrix, tile, &panel, sums);
        } else {
            const float *x = batch->x + token * batch->columns;
            isa->float_tile(tile, matrix->type, batch->columns, x, batch->columns, tokens, sums,
                            TILE);
        }
        for (int t = 0; t < tokens; t++) {
            if (row + TILE <= matrix->rows)
                write_rows(product, sums + t * TILE, token + t, row, TILE);
            else write_rows(product, sums + t * TILE, token + t, row, matrix->rows - row);
        }
    }
}

static bool multiply_batch(const float *x, long tokens, const struct product *products, int count) {
    const struct matrix *first = products[0].matrix;
    struct batch batch = {x, tokens, first->columns, .group = first->group, .products = products};
    if (batch.group) {
        batch.groups = batch.columns / batch.group;
        long values = tokens * batch.columns, roundings = tokens * batch.groups;
        batch.values = allocate(values * sizeof(int16_t) + roundings * sizeof(struct rounding));
        if (!batch.values) return false;
        batch.roundings = (struct rounding *)(batch.values + values);
        run_job((struct job){round_inputs, &batch, pieces(tokens, PANEL), batch.columns * 2, 0});
    }
    long tiles = 0;
    for (int i = 0; i < count; i++) tiles += pieces(products[i].matrix->rows, TILE);
    run_job((struct job){multiply_tile, &batch, tiles, batch.columns * (tokens + 2) / 5, 0});
    free(batch.values);
    return true;
}

bool multiply(const float *x, long tokens, const struct product *products, int count) {
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && products[end].matrix->group == products[first].matrix->group) end++;
        if (!multiply_batch(x, tokens, products + first, end - first)) return false;
    }
    return true;
}
