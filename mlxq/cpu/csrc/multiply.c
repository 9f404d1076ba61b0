#include "multiply.h"

#include <stdlib.h>

#include "pool.h"
#include "tiling.h"

enum { CACHED_INPUTS = 1 << 18 };  // that go through the tiles together, and stay in a core's cache

// Routes that follow one another once sorted, and have one expert.
struct run {
    long first, count;
};

struct multiplication {
    const struct product *products;
    long columns, groups, tiles;  // the tiles of one expert of all the matrices
    int group;  // 0 for float matrices
    long tile_bytes[MOST_PRODUCTS];
    struct route *routes;  // in the order of their experts
    struct run *runs, *panels;  // each run goes through a tile at once, a panel at a time
    long run_count, panel_count;
    void *inputs;  // [routes][columns], as floats or as panels of rounded values
    struct rounding *roundings;  // [routes][groups]
};

static void add_runs(struct multiplication *job, long first, long count) {
    const long longest = larger(2, CACHED_INPUTS / job->columns / PANEL) * PANEL;
    for (long i = 0; i < count; i += longest)
        job->runs[job->run_count++] = (struct run){first + i, smaller(longest, count - i)};
    for (long i = 0; i < count; i += PANEL)
        job->panels[job->panel_count++] = (struct run){first + i, smaller(PANEL, count - i)};
}

static void sort_routes(struct multiplication *job, const struct route *routes, long count,
                        long *next) {
    const long experts = job->products->matrix->experts;
    memset(next, 0, experts * sizeof *next);
    for (long i = 0; i < count; i++) next[routes[i].expert]++;
    for (long expert = 0, first = 0; expert < experts; expert++) {
        const long routed = next[expert];
        if (routed) add_runs(job, first, routed);
        next[expert] = first;
        first += routed;
    }
    for (long i = 0; i < count; i++) job->routes[next[routes[i].expert]++] = routes[i];
}

static struct panel panel_of(const struct multiplication *job, long first, int tokens) {
    return (struct panel){tokens, (int16_t *)job->inputs + first * job->columns,
                          job->roundings + first * job->groups};
}

static void gather_panel(const void *context, long index, void *scratch) {
    const struct multiplication *job = context;
    const struct run run = job->panels[index];
    const float *rows[PANEL];
    for (int t = 0; t < run.count; t++) rows[t] = job->routes[run.first + t].x;
    if (job->group) {
        const struct panel panel = panel_of(job, run.first, run.count);
        isa->round_panel(rows, job->columns, job->group, &panel);
        return;
    }
    for (int t = 0; t < run.count; t++)
        memcpy((float *)job->inputs + (run.first + t) * job->columns, rows[t],
               job->columns * sizeof(float));
}

INLINE void write_rows(float *restrict sums, const float *factor, const float *bias, float *out,
                       long count) {
    if (factor)
        for (long i = 0; i < count; i++) sums[i] *= *factor;
    if (bias)
        for (long i = 0; i < count; i++) sums[i] += bias[i];
    memcpy(out, sums, count * sizeof *out);
}

// The tile stays in the cache while every route of the run goes through it.
static void multiply_tile(const void *context, long item, void *scratch) {
    const struct multiplication *job = context;
    const struct run run = job->runs[item / job->tiles];
    const struct product *product = job->products;
    long index = item % job->tiles;
    for (; index * TILE >= product->matrix->rows; product++)
        index -= pieces(product->matrix->rows, TILE);

    const struct matrix *matrix = product->matrix;
    const long expert = job->routes[run.first].expert, rows = matrix->rows, row = index * TILE;
    const char *tile = matrix->data + (expert * pieces(rows, TILE) + index) *
                                          job->tile_bytes[product - job->products];
    const float *factor = matrix->factors ? matrix->factors + expert : NULL;
    const float *bias = matrix->bias ? matrix->bias + expert * rows + row : NULL;
    const long step = job->group ? PANEL : FLOAT_PANEL, end = run.first + run.count;
    _Alignas(64) float sums[PANEL * TILE];
    for (long first = run.first; first < end; first += step) {
        const int tokens = smaller(step, end - first);
        float *outs[PANEL];
        for (int t = 0; t < tokens; t++) {
            const struct route *route = job->routes + first + t;
            outs[t] = product->out + route->token * product->stride + route->nth * rows + row;
            __builtin_prefetch(outs[t], 1);
        }
        if (job->group) {
            const struct panel panel = panel_of(job, first, tokens);
            isa->packed_tile(matrix, tile, &panel, sums);
        } else {
            const float *x = (float *)job->inputs + first * job->columns;
            isa->float_tile(tile, matrix->type, job->columns, x, job->columns, tokens, sums, TILE);
        }
        for (int t = 0; t < tokens; t++) {
            if (row + TILE <= rows) write_rows(sums + t * TILE, factor, bias, outs[t], TILE);
            else write_rows(sums + t * TILE, factor, bias, outs[t], rows - row);
        }
    }
}

bool multiply(const struct route *routes, long count, const struct product *products,
              int matrices) {
    const struct matrix *matrix = products->matrix;
    struct multiplication job = {products, matrix->columns, .group = matrix->group};
    job.groups = job.group ? job.columns / job.group : 0;
    for (int i = 0; i < matrices; i++) {
        job.tiles += pieces(products[i].matrix->rows, TILE);
        job.tile_bytes[i] = tile_bytes(products[i].matrix);
    }
    const size_t input_bytes = count * job.columns * (job.group ? sizeof(int16_t) : sizeof(float));
    job.inputs = allocate(input_bytes + count * job.groups * sizeof *job.roundings);
    job.routes = allocate(count * (sizeof *routes + 2 * sizeof *job.runs) +
                          matrix->experts * sizeof(long));
    const bool had_memory = job.inputs && job.routes;
    if (had_memory) {
        job.roundings = (struct rounding *)((char *)job.inputs + input_bytes);
        job.runs = (struct run *)(job.routes + count);
        job.panels = job.runs + count;
        sort_routes(&job, routes, count, (long *)(job.panels + count));
        run_job((struct job){gather_panel, &job, job.panel_count,
                             job.columns * count / job.panel_count / 4, 0});
        run_job((struct job){multiply_tile, &job, job.run_count * job.tiles,
                             job.columns * (count / job.run_count + 2) / 5, 0});
    }
    free(job.routes);
    free(job.inputs);
    return had_memory;
}
