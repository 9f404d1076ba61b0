// The instructions that read or write what a sequence keeps between steps.
#include <stdlib.h>

#include "attend.h"
#include "pool.h"
#include "program.h"

// With fewer panels than this for each thread, and a longer context, the panels are cut up.
enum { FEW_PANELS = 4, LONG_CONTEXT = 128 };
enum { CHANNELS_AT_ONCE = 512 };

struct task {
    const struct instruction *op;
    const struct batch *batch;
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

static struct head_tiles cached_head(struct kv_cache cache, struct head_shape shape, long head) {
    const long before = head * cache.capacity * float_bytes(cache.type);
    return (struct head_tiles){cache.keys + before * shape.key_width,
                               cache.values + before * pieces(shape.value_width, TILE) * TILE,
                               cache.capacity, shape.key_width, shape.value_width, cache.type};
}

INLINE void put(char *array, enum float_type type, long index, float x) {
    if (type == FLOAT16) ((uint16_t *)array)[index] = to_half(x);
    else ((float *)array)[index] = x;
}

void store_token(const struct instruction *op, const struct batch *batch, long token) {
    const struct sequence *sequence = batch->sequences;
    while (token >= sequence->first + sequence->count) sequence++;
    const struct head_shape shape = batch->shapes[op->sizes[0]];
    const struct kv_cache cache = sequence->caches[op->sizes[0]];
    const long at = sequence->offset + token - sequence->first - cache.start;
    const float *key = floats_of(batch, op->in[0], token);
    const float *value = floats_of(batch, op->in[1], token);
    for (long head = 0; head < shape.heads; head++) {
        const struct head_tiles tiles = cached_head(cache, shape, head);
        const long lane = at / TILE * shape.key_width * TILE + at % TILE;
        for (long i = 0; i < shape.key_width; i++)
            put(tiles.keys, cache.type, lane + i * TILE, *key++);
        for (long i = 0; i < shape.value_width; i++)
            put(tiles.values, cache.type, (i / TILE * cache.capacity + at) * TILE + i % TILE,
                *value++);
    }
}

static long query_heads_for_each_key_head(const struct task *task) {
    const struct head_shape shape = task->batch->shapes[task->op->sizes[0]];
    return task->op->in[0].width / shape.key_width / shape.heads;
}

static long panels_for_each_key_head(const struct task *task, const struct sequence *sequence) {
    return pieces(query_heads_for_each_key_head(task) * sequence->count, FLOAT_PANEL);
}

// The panels are counted by sequence, then by key head.
static struct query_panel panel_at(const struct task *task, long index) {
    const struct instruction *op = task->op;
    const struct head_shape shape = task->batch->shapes[op->sizes[0]];
    const struct sequence *sequence = task->batch->sequences;
    long panels;
    while (index >= shape.heads * (panels = panels_for_each_key_head(task, sequence))) {
        index -= shape.heads * panels;
        sequence++;
    }
    const struct kv_cache cache = sequence->caches[op->sizes[0]];
    const long shared_by = query_heads_for_each_key_head(task), window = op->sizes[1];
    const long key_head = index / panels, first = index % panels * FLOAT_PANEL;
    struct query_panel panel = {
        .head = cached_head(cache, shape, key_head),
        .count = smaller(FLOAT_PANEL, shared_by * sequence->count - first),
        .scale = op->number,
    };
    for (long row = first; row < first + panel.count; row++) {
        const long token = sequence->first + row / shared_by;
        const long head = key_head * shared_by + row % shared_by;
        const long end = sequence->offset + row / shared_by + 1 - cache.start;
        const float *sinks = floats_of(task->batch, op->in[1], token);
        panel.queries[row - first] = (struct query){
            .vector = floats_of(task->batch, op->in[0], token) + head * shape.key_width,
            .first = window ? larger(0, end - window) : 0,
            .end = end,
            .sink = sinks ? sinks[head] : -INFINITY,
            .out = floats_of(task->batch, op->out, token) + head * shape.value_width,
        };
    }
    return panel;
}

static void attend_panel(const void *context, long index, void *scratch) {
    struct query_panel panel = panel_at(context, index);
    attend(&panel, scratch);
}

bool attend_batch(const struct instruction *op, const struct batch *batch) {
    const struct task task = {op, batch};
    const struct head_shape shape = batch->shapes[op->sizes[0]];
    long count = 0, end = 0;
    for (long i = 0; i < batch->sequence_count; i++) {
        const struct sequence *sequence = batch->sequences + i;
        const long start = sequence->caches[op->sizes[0]].start;
        count += shape.heads * panels_for_each_key_head(&task, sequence);
        end = larger(end, sequence->offset + sequence->count - start);
    }
    if (end <= LONG_CONTEXT || count >= FEW_PANELS * thread_count())
        return run_job((struct job){attend_panel, &task, count, (end + TILE) * shape.key_width / 4,
                                    attend_scratch_bytes(shape.key_width, end)});
    struct query_panel *panels = allocate(count * sizeof *panels);
    for (long index = 0; panels && index < count; index++) panels[index] = panel_at(&task, index);
    const bool done = panels && attend_in_pieces(panels, count, end);
    free(panels);
    return done;
}

// The state is a ring of the last inputs, [taps - 1][channels], in which a position has its row.
static void convolve_channels(const void *context, long index, void *scratch) {
    const struct task *task = context;
    const struct instruction *op = task->op;
    const long channels = op->out.width, runs = pieces(channels, CHANNELS_AT_ONCE);
    const long first = index % runs * CHANNELS_AT_ONCE, kept = op->in[1].width / channels - 1;
    const long count = smaller(CHANNELS_AT_ONCE, channels - first);
    const struct sequence *sequence = task->batch->sequences + index / runs;
    float *ring = sequence->state + op->sizes[0] + first;
    for (long t = 0; t < sequence->count; t++) {
        const long token = sequence->first + t, position = sequence->offset + t;
        const float *x = floats_of(task->batch, op->in[0], token) + first;
        const float *taps = floats_of(task->batch, op->in[1], token) + first;
        float *out = floats_of(task->batch, op->out, token) + first;
        for (long i = 0; i < count; i++) out[i] = x[i] * taps[kept * channels + i];
        for (long tap = 0; tap < kept; tap++, taps += channels) {
            const float *earlier = ring + (position + tap) % kept * channels;
            for (long i = 0; i < count; i++) out[i] += earlier[i] * taps[i];
        }
        memcpy(ring + position % kept * channels, x, count * sizeof *x);
    }
}

bool convolve_batch(const struct instruction *op, const struct batch *batch) {
    const long items = batch->sequence_count * pieces(op->out.width, CHANNELS_AT_ONCE);
    const long cost = 2 * CHANNELS_AT_ONCE * batch->tokens / batch->sequence_count;
    return run_job((struct job){convolve_channels, &(struct task){op, batch}, items, cost, 0});
}

static void delta_rule_head(const void *context, long index, void *scratch) {
    const struct task *task = context;
    const struct instruction *op = task->op;
    const long key_width = op->sizes[1], heads = op->in[4].width, head = index % heads;
    const long value_width = op->out.width / heads;
    const long key_head = head / (heads / (op->in[1].width / key_width));
    const struct sequence *sequence = task->batch->sequences + index / heads;
    float *state = sequence->state + op->sizes[0] + head * value_width * key_width;
    for (long token = sequence->first; token < sequence->first + sequence->count; token++) {
        const float *decays = floats_of(task->batch, op->in[3], token);
        float *decay = scratch;
        for (long i = 0; i < key_width; i++)
            decay[i] = decays[op->in[3].width == heads ? head : head * key_width + i];
        const struct delta_token step = {
            .query = floats_of(task->batch, op->in[0], token) + key_head * key_width,
            .key = floats_of(task->batch, op->in[1], token) + key_head * key_width,
            .decay = decay,
            .value = floats_of(task->batch, op->in[2], token) + head * value_width,
            .beta = floats_of(task->batch, op->in[4], token)[head],
            .key_width = key_width,
            .value_width = value_width,
            .out = floats_of(task->batch, op->out, token) + head * value_width,
        };
        isa->delta_step(&step, state, state);
    }
}

bool delta_rule_batch(const struct instruction *op, const struct batch *batch) {
    const long items = batch->sequence_count * op->in[4].width, key_width = op->sizes[1];
    const long cost = batch->tokens * op->out.width * key_width / items / 4;
    return run_job((struct job){delta_rule_head, &(struct task){op, batch}, items, cost,
                                key_width * sizeof(float)});
}
