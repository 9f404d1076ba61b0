#include "attend.h"

#include <stdlib.h>

#include "pool.h"

enum { TILES_AT_ONCE = 8 };

size_t attend_scratch_bytes(long key_width, long positions) {
    return FLOAT_PANEL * (pieces(key_width, TILE) + pieces(positions, TILE)) * TILE * sizeof(float);
}

static void prepare(struct query_panel *panel, float *scratch) {
    const long width = panel->head.key_width;
    panel->first = panel->queries[0].first;
    panel->end = 0;
    for (int q = 0; q < panel->count; q++) {
        const struct query query = panel->queries[q];
        panel->first = smaller(panel->first, query.first);
        panel->end = larger(panel->end, query.end);
        for (long i = 0; i < width; i++) scratch[q * width + i] = query.vector[i] * panel->scale;
    }
    panel->stride = pieces(panel->end, TILE) * TILE;
    panel->vectors = scratch;
    panel->scores = scratch + FLOAT_PANEL * pieces(width, TILE) * TILE;
}

static void score(const struct query_panel *panel, long first_tile, long end_tile) {
    const struct head_tiles head = panel->head;
    const long tile_bytes = head.key_width * TILE * float_bytes(head.type);
    end_tile = smaller(end_tile, panel->stride / TILE);
    for (long tile = larger(first_tile, panel->first / TILE); tile < end_tile; tile++)
        isa->float_tile(head.keys + tile * tile_bytes, head.type, head.key_width, panel->vectors,
                        head.key_width, panel->count, panel->scores + tile * TILE, panel->stride);
}

static void weigh(struct query_panel *panel, int q) {
    panel->factors[q] =
        1 / isa->softmax(panel->scores + q * panel->stride, panel->first / TILE * TILE,
                         panel->stride, panel->queries + q);
}

static void mix(const struct query_panel *panel, long tile) {
    const struct head_tiles head = panel->head;
    const long skipped = (tile * head.capacity + panel->first) * TILE * float_bytes(head.type);
    float sums[FLOAT_PANEL * TILE];
    isa->float_tile(head.values + skipped, head.type, panel->end - panel->first,
                    panel->scores + panel->first, panel->stride, panel->count, sums, TILE);
    for (int q = 0; q < panel->count; q++) {
        float *out = panel->queries[q].out + tile * TILE, factor = panel->factors[q];
        for (long i = 0; i < smaller(TILE, head.value_width - tile * TILE); i++)
            out[i] = sums[q * TILE + i] * factor;
    }
}

void attend(struct query_panel *panel, float *scratch) {
    prepare(panel, scratch);
    score(panel, 0, panel->stride / TILE);
    for (int q = 0; q < panel->count; q++) weigh(panel, q);
    for (long tile = 0; tile * TILE < panel->head.value_width; tile++) mix(panel, tile);
}

struct stage {
    struct query_panel *panels;
    long each;  // items to a panel
};

static void score_piece(const void *context, long index, void *scratch) {
    const struct stage *stage = context;
    const long first = index % stage->each * TILES_AT_ONCE;
    score(stage->panels + index / stage->each, first, first + TILES_AT_ONCE);
}

static void weigh_piece(const void *context, long index, void *scratch) {
    const struct stage *stage = context;
    struct query_panel *panel = stage->panels + index / stage->each;
    if (index % stage->each < panel->count) weigh(panel, index % stage->each);
}

static void mix_piece(const void *context, long index, void *scratch) {
    const struct stage *stage = context;
    mix(stage->panels + index / stage->each, index % stage->each);
}

bool attend_in_pieces(struct query_panel *panels, long count, long positions) {
    const struct head_tiles head = panels->head;
    const size_t bytes = attend_scratch_bytes(head.key_width, positions);
    char *scratch = allocate(count * bytes);
    if (!scratch) return false;
    for (long i = 0; i < count; i++) prepare(panels + i, (float *)(scratch + i * bytes));
    struct stage scores = {panels, pieces(positions, TILES_AT_ONCE * TILE)};
    struct stage weights = {panels, FLOAT_PANEL}, mixes = {panels, pieces(head.value_width, TILE)};
    run_job((struct job){score_piece, &scores, count * scores.each, 16 * head.key_width, 0});
    run_job((struct job){weigh_piece, &weights, count * weights.each, positions / 2, 0});
    run_job((struct job){mix_piece, &mixes, count * mixes.each, 2 * positions, 0});
    free(scratch);
    return true;
}
