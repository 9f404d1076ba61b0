#include "decoder.h"

#include <stdlib.h>

#include "attend.h"
#include "float_ops.h"
#include "multiply.h"
#include "pool.h"

// With fewer panels than this for each thread, and a longer context, the panels are cut up.
enum { FEW_PANELS = 4, LONG_CONTEXT = 128 };

struct state {
    const struct block *block;
    struct cache cache;
    struct step step;
    long heads, key_heads, panels;  // panels of queries for each key head
    float *normed, *queries, *keys, *values, *attended, *gate, *up;  // each [tokens][its width]
};

// Rounds to the nearest float16, and to the largest finite one beyond its range.
static uint16_t to_half(float x) {
    float size = fabsf(x) > 65504 ? 65504 : fabsf(x);
    bool subnormal = size < 0x1p-14f;
    if (subnormal) size += 0.5f;  // which leaves a count of 2^-24 in the low bits
    uint32_t bits;
    memcpy(&bits, &size, sizeof bits);
    uint32_t half = subnormal ? bits : (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    return (isnan(x) ? 0x7e00 : half & 0x7fff) | (signbit(x) ? 0x8000 : 0);
}

static struct head_tiles cached_head(const struct state *state, long head) {
    const long width = state->block->head_width, capacity = state->cache.capacity;
    uint16_t *keys = state->cache.keys + head * capacity * width;
    uint16_t *values = state->cache.values + head * capacity * pieces(width, TILE) * TILE;
    return (struct head_tiles){(char *)keys, (char *)values, capacity, width, width, FLOAT16};
}

static void turn_head(const struct state *state, long token, const float *gain, float *head) {
    const struct block *block = state->block;
    const long width = block->head_width;
    if (gain) isa->norm(head, gain, NULL, block->eps, false, width, head);
    isa->rope(head, state->step.turns + token * width, width / 2, block->traditional, head);
}

static void turn_and_cache(const void *context, long token, void *scratch) {
    const struct state *state = context;
    const long width = state->block->head_width, position = state->step.offset + token;
    for (long head = token * state->heads; head < (token + 1) * state->heads; head++)
        turn_head(state, token, state->block->query_norm, state->queries + head * width);
    for (long head = 0; head < state->key_heads; head++) {
        float *key = state->keys + (token * state->key_heads + head) * width;
        float *value = state->values + (token * state->key_heads + head) * width;
        turn_head(state, token, state->block->key_norm, key);
        struct head_tiles tiles = cached_head(state, head);
        uint16_t *keys = (uint16_t *)tiles.keys + position / TILE * width * TILE + position % TILE;
        uint16_t *values = (uint16_t *)tiles.values + position * TILE;
        for (long i = 0; i < width; i++) {
            keys[i * TILE] = to_half(key[i]);
            values[i / TILE * tiles.capacity * TILE + i % TILE] = to_half(value[i]);
        }
    }
}

static struct query_panel panel_at(const struct state *state, long index) {
    const struct block *block = state->block;
    const long shared_by = state->heads / state->key_heads, key_head = index / state->panels;
    const long first = index % state->panels * FLOAT_PANEL;
    struct query_panel panel = {
        .head = cached_head(state, key_head),
        .count = smaller(FLOAT_PANEL, shared_by * state->step.tokens - first),
        .scale = block->scale,
    };
    for (long row = first; row < first + panel.count; row++) {
        long token = row / shared_by, end = state->step.offset + token + 1;
        long head = token * state->heads + key_head * shared_by + row % shared_by;
        panel.queries[row - first] = (struct query){
            .vector = state->queries + head * block->head_width,
            .first = block->window ? larger(0, end - block->window) : 0,
            .end = end,
            .sink = -INFINITY,
            .out = state->attended + head * block->head_width,
        };
    }
    return panel;
}

static void attend_panel(const void *context, long index, void *scratch) {
    struct query_panel panel = panel_at(context, index);
    attend(&panel, scratch);
}

static bool attend_all(const struct state *state) {
    const long width = state->block->head_width, end = state->step.offset + state->step.tokens;
    const long count = state->key_heads * state->panels;
    if (end <= LONG_CONTEXT || count >= FEW_PANELS * thread_count())
        return run_job((struct job){attend_panel, state, count, end * width / 4,
                                    attend_scratch_bytes(width, end)});
    struct query_panel *panels = allocate(count * sizeof *panels);
    for (long index = 0; panels && index < count; index++) panels[index] = panel_at(state, index);
    bool done = panels && attend_in_pieces(panels, count, end);
    free(panels);
    return done;
}

static void normalize(const struct state *state, const float *gain) {
    run_norm((struct norm){state->step.x, gain, NULL, state->block->eps, false, state->step.tokens,
                           state->block->query.columns, state->normed});
}

static bool project_and_cache(const struct state *state) {
    const struct block *block = state->block;
    struct product products[] = {{&block->query, state->queries, false},
                                 {&block->key, state->keys, false},
                                 {&block->value, state->values, false}};
    normalize(state, block->attention_norm);
    return multiply(state->normed, state->step.tokens, products, 3) &&
           run_job((struct job){turn_and_cache, state, state->step.tokens, 4 * block->key.rows, 0});
}

static bool add_attention(const struct state *state) {
    struct product output = {&state->block->output, state->step.x, true};
    return attend_all(state) && multiply(state->attended, state->step.tokens, &output, 1);
}

static bool add_mlp(const struct state *state) {
    const struct block *block = state->block;
    const long tokens = state->step.tokens;
    struct product inner[] = {{&block->gate, state->gate, false}, {&block->up, state->up, false}};
    struct product down = {&block->down, state->step.x, true};
    normalize(state, block->mlp_norm);
    if (!multiply(state->normed, tokens, inner, 2)) return false;
    run_activate(
        (struct activate){SILU, state->gate, state->up, tokens * block->up.rows, state->gate});
    return multiply(state->gate, tokens, &down, 1);
}

bool run_block(const struct block *block, struct cache cache, struct step step, bool cache_only) {
    struct state state = {block, cache, step, .heads = block->query.rows / block->head_width,
                          .key_heads = block->key.rows / block->head_width};
    state.panels = pieces(state.heads / state.key_heads * step.tokens, FLOAT_PANEL);
    const long attention_floats = 2 * (block->query.rows + block->key.rows);
    const long floats = block->query.columns + larger(attention_floats, 2 * block->up.rows);
    state.normed = allocate(step.tokens * floats * sizeof(float));
    if (!state.normed) return false;
    state.queries = state.gate = state.normed + step.tokens * block->query.columns;
    state.keys = state.queries + step.tokens * block->query.rows;
    state.values = state.keys + step.tokens * block->key.rows;
    state.attended = state.values + step.tokens * block->value.rows;
    state.up = state.gate + step.tokens * block->gate.rows;
    bool done =
        project_and_cache(&state) && (cache_only || (add_attention(&state) && add_mlp(&state)));
    free(state.normed);
    return done;
}
