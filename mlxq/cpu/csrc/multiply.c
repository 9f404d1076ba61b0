#include "multiply.h"

#include <stdlib.h>

#include "pool.h"
#include "tiling.h"

enum { CACHED_INPUTS = 1 << 18 };  // that go through the tiles together, and stay in a core's cache

// Some tokens' inputs, rounded as their matrices want them.
struct inputs {
    const float *x;
    long tokens, columns, groups;
    int group;  // 0 for float matrices, which take `x` as it is
    int16_t *values;
    struct rounding *roundings;
    const long *places;  // each token's row of the result, or NULL if they follow on from `first`
    long first;
};

static struct panel panel_from(const struct inputs *inputs, long token) {
    return (struct panel){smaller(PANEL, inputs->tokens - token),
                          inputs->values + token * inputs->columns,
                          inputs->roundings + token * inputs->groups};
}

static void round_inputs(const void *context, long index, void *scratch) {
    const struct inputs *inputs = context;
    struct panel panel = panel_from(inputs, index * PANEL);
    isa->round_panel(inputs->x + index * PANEL * inputs->columns, inputs->columns, inputs->group,
                     &panel);
}

// The caller frees `values`. False means that memory ran out.
static bool make_inputs(struct inputs *inputs, const struct matrix *matrix, const float *x,
                        long tokens) {
    *inputs = (struct inputs){x, tokens, matrix->columns, 0, matrix->group};
    if (!matrix->bits) return true;
    inputs->groups = matrix->columns / matrix->group;
    const long values = tokens * inputs->columns, roundings = tokens * inputs->groups;
    inputs->values = allocate(values * sizeof(int16_t) + roundings * sizeof(struct rounding));
    if (!inputs->values) return false;
    inputs->roundings = (struct rounding *)(inputs->values + values);
    return true;
}

INLINE void write_rows(const struct product *product, float *restrict sums, float *out, long row,
                       long count) {
    const float *bias = product->matrix->bias, *factor = product->matrix->factors;
    if (factor)
        for (long i = 0; i < count; i++) sums[i] *= *factor;
    if (bias)
        for (long i = 0; i < count; i++) sums[i] += bias[row + i];
    if (product->add)
        for (long i = 0; i < count; i++) sums[i] += out[i];
    memcpy(out, sums, count * sizeof *out);
}

// The tile stays in the cache while every token goes through it.
static void multiply_tile(const struct inputs *inputs, const struct product *product, long index) {
    const struct matrix *matrix = product->matrix;
    const char *tile = matrix->data + index * tile_bytes(matrix);
    const long row = index * TILE, step = matrix->bits ? PANEL : FLOAT_PANEL;
    _Alignas(64) float sums[PANEL * TILE];
    for (long token = 0; token < inputs->tokens; token += step) {
        int tokens = smaller(step, inputs->tokens - token);
        float *outs[PANEL];
        for (int t = 0; t < tokens; t++) {
            long place = inputs->places ? inputs->places[token + t] : inputs->first + token + t;
            outs[t] = product->out + place * matrix->rows + row;
            __builtin_prefetch(outs[t], 1);
        }
        if (matrix->bits) {
            struct panel panel = panel_from(inputs, token);
            isa->packed_tile(matrix, tile, &panel, sums);
        } else {
            const float *x = inputs->x + token * inputs->columns;
            isa->float_tile(tile, matrix->type, inputs->columns, x, inputs->columns, tokens, sums,
                            TILE);
        }
        for (int t = 0; t < tokens; t++) {
            if (row + TILE <= matrix->rows)
                write_rows(product, sums + t * TILE, outs[t], row, TILE);
            else write_rows(product, sums + t * TILE, outs[t], row, matrix->rows - row);
        }
    }
}

static long tile_nanoseconds(long columns, long tokens) { return columns * (tokens + 2) / 5; }

// Products that share their rounded inputs.
struct batch {
    struct inputs inputs;
    const struct product *products;
};

static void batch_tile(const void *context, long index, void *scratch) {
    const struct batch *batch = context;
    const struct product *product = batch->products;
    for (; index * TILE >= product->matrix->rows; product++)
        index -= pieces(product->matrix->rows, TILE);
    multiply_tile(&batch->inputs, product, index);
}

static bool multiply_batch(const float *x, long tokens, const struct product *products, int count) {
    const long columns = products->matrix->columns;
    const long step = larger(2, CACHED_INPUTS / columns / PANEL) * PANEL;
    long tiles = 0;
    for (int i = 0; i < count; i++) tiles += pieces(products[i].matrix->rows, TILE);
    for (long first = 0; first < tokens; first += step) {
        const long some = smaller(step, tokens - first);
        struct batch batch = {.products = products};
        if (!make_inputs(&batch.inputs, products->matrix, x + first * columns, some)) return false;
        batch.inputs.first = first;
        if (batch.inputs.group)
            run_job((struct job){round_inputs, &batch.inputs, pieces(some, PANEL), columns * 2, 0});
        run_job((struct job){batch_tile, &batch, tiles, tile_nanoseconds(columns, some), 0});
        free(batch.inputs.values);
    }
    return true;
}

bool multiply(const float *x, long tokens, const struct product *products, int count) {
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && products[end].matrix->group == products[first].matrix->group) end++;
        if (!multiply_batch(x, tokens, products + first, end - first)) return false;
    }
    return true;
}

// The routes in the order of their experts. Those of the nth expert in use start at `starts[n]`.
struct sorted_routes {
    const float *x;
    const struct matrix *matrix;
    struct routes routes;
    float *out, *gathered;
    long *order, *starts, used;
    struct inputs inputs;  // of all the routes
};

static void sort_routes(struct sorted_routes *sorted, long *next) {
    const struct routes routes = sorted->routes;
    memset(next, 0, sorted->matrix->experts * sizeof *next);
    for (long i = 0; i < routes.count; i++) next[routes.experts[i]]++;
    for (long expert = 0, start = 0; expert < sorted->matrix->experts; expert++) {
        const long count = next[expert];
        if (count) sorted->starts[sorted->used++] = start;
        next[expert] = start;
        start += count;
    }
    sorted->starts[sorted->used] = routes.count;
    for (long i = 0; i < routes.count; i++) sorted->order[next[routes.experts[i]]++] = i;
}

static struct inputs expert_inputs(const struct sorted_routes *sorted, long nth) {
    struct inputs inputs = sorted->inputs;
    const long start = sorted->starts[nth];
    inputs.tokens = sorted->starts[nth + 1] - start;
    inputs.places = sorted->order + start;
    inputs.x += start * inputs.columns;
    if (inputs.group) {
        struct panel panel = panel_from(&inputs, start);
        inputs.values = panel.values;
        inputs.roundings = panel.groups;
    }
    return inputs;
}

static void gather_inputs(const void *context, long nth, void *scratch) {
    const struct sorted_routes *sorted = context;
    const struct inputs inputs = expert_inputs(sorted, nth);
    const long columns = inputs.columns;
    for (long t = 0; t < inputs.tokens; t++)
        memcpy(sorted->gathered + (sorted->starts[nth] + t) * columns,
               sorted->x + sorted->routes.sources[inputs.places[t]] * columns,
               columns * sizeof(float));
    for (long panel = 0; inputs.group && panel * PANEL < inputs.tokens; panel++)
        round_inputs(&inputs, panel, NULL);
}

static void expert_tile(const void *context, long index, void *scratch) {
    const struct sorted_routes *sorted = context;
    const long tiles = pieces(sorted->matrix->rows, TILE);
    const struct inputs inputs = expert_inputs(sorted, index / tiles);
    const struct matrix expert = expert_of(sorted->matrix, sorted->routes.experts[*inputs.places]);
    multiply_tile(&inputs, &(struct product){&expert, sorted->out, false}, index % tiles);
}

bool multiply_experts(const float *x, const struct matrix *matrix, struct routes routes,
                      float *out) {
    struct sorted_routes sorted = {x, matrix, routes, out};
    sorted.order = allocate((routes.count + 2 * matrix->experts + 1) * sizeof(long));
    sorted.gathered = allocate(routes.count * matrix->columns * sizeof(float));
    const bool had_memory = sorted.order && sorted.gathered &&
                            make_inputs(&sorted.inputs, matrix, sorted.gathered, routes.count);
    if (had_memory) {
        sorted.starts = sorted.order + routes.count;
        sort_routes(&sorted, sorted.starts + matrix->experts + 1);
        const long each = routes.count / sorted.used, tiles = pieces(matrix->rows, TILE);
        run_job((struct job){gather_inputs, &sorted, sorted.used, each * matrix->columns / 2, 0});
        run_job((struct job){expert_tile, &sorted, sorted.used * tiles,
                             tile_nanoseconds(matrix->columns, each), 0});
    }
    free(sorted.inputs.values);
    free(sorted.gathered);
    free(sorted.order);
    return had_memory;
}
