#include "float_ops.h"

#include <stdlib.h>

#include "attend.h"
#include "pool.h"

enum { ACTIVATION_RUN = 2048, LOSS_RUN = 1024 };

static void norm_row(const void *context, long row, void *scratch) {
    const struct norm *op = context;
    isa->norm(op->x + row * op->width, op->weight, op->bias, op->eps, op->center, op->width,
              op->out + row * op->width);
}

void run_norm(struct norm op) { run_job((struct job){norm_row, &op, op.rows, op.width / 3, 0}); }

static void activate_run(const void *context, long index, void *scratch) {
    const struct activate *op = context;
    long first = index * ACTIVATION_RUN;
    isa->activate(op->kind, op->x + first, op->times ? op->times + first : NULL,
                  smaller(ACTIVATION_RUN, op->count - first), op->out + first);
}

void run_activate(struct activate op) {
    run_job(
        (struct job){activate_run, &op, pieces(op.count, ACTIVATION_RUN), ACTIVATION_RUN / 2, 0});
}

static void rope_token(const void *context, long index, void *scratch) {
    const struct rope *op = context;
    long batch = index / op->x.tokens, token = index % op->x.tokens, turned = op->turns.width;
    for (long head = 0; head < op->x.heads; head++) {
        float *x = row_of(&op->x, batch, head, token), *out = row_of(&op->out, batch, head, token);
        isa->rope(x, row_of(&op->turns, batch, 0, token), turned / 2, op->traditional, out);
        memmove(out + turned, x + turned, (op->x.width - turned) * sizeof *x);
    }
}

void run_rope(struct rope op) {
    run_job(
        (struct job){rope_token, &op, op.x.batch * op.x.tokens, op.x.heads * op.x.width / 2, 0});
}

static void delta_head(const void *context, long index, void *scratch) {
    const struct delta_rule *op = context;
    const long batch = index / op->values.heads, head = index % op->values.heads;
    const long key_head = head / (op->values.heads / op->keys.heads);
    float *after = row_of(&op->after, batch, head, 0);
    for (long t = 0; t < op->values.tokens; t++) {
        const struct delta_token token = {
            .query = row_of(&op->queries, batch, key_head, t),
            .key = row_of(&op->keys, batch, key_head, t),
            .decay = row_of(&op->decays, batch, head, t),
            .value = row_of(&op->values, batch, head, t),
            .beta = *row_of(&op->betas, batch, head, t),
            .key_width = op->keys.width,
            .value_width = op->values.width,
            .out = row_of(&op->out, batch, head, t),
        };
        isa->delta_step(&token, t ? after : row_of(&op->before, batch, head, 0), after);
    }
}

void run_delta_rule(struct delta_rule op) {
    const long cost = op.values.tokens * op.values.width * op.keys.width / 4;
    run_job((struct job){delta_head, &op, op.values.batch * op.values.heads, cost, 0});
}

static void round_group(const void *context, long index, void *scratch) {
    isa->round_group(context, index);
}

void run_plain_rounding(struct plain_rounding op) {
    run_job((struct job){round_group, &op, op.groups, op.group / 4, 0});
}

static void loss_run(const void *context, long index, void *scratch) {
    struct weights run = *(const struct weights *)context;
    const long first = index * LOSS_RUN;
    run.values += first * float_bytes(run.type);
    if (run.stored) run.stored += first;
    run.count = smaller(LOSS_RUN, run.count - first);
    run.squares += 3 * index;
    run.outside += first;
    isa->weight_losses(&run);
}

// The runs are summed in order, so the threads do not change the result.
bool run_weight_losses(struct weights weights, double *squares) {
    const long runs = pieces(weights.count, LOSS_RUN);
    if (!(weights.squares = allocate(3 * runs * sizeof(float)))) return false;
    run_job((struct job){loss_run, &weights, runs, LOSS_RUN / 16, 0});
    for (long i = 0; i < 3 * runs; i++) squares[i % 3] += weights.squares[i];
    free(weights.squares);
    return true;
}

struct attention_job {
    struct attention op;
    long parts;  // threads that share one key head's queries
    struct head_tiles shape;
    size_t key_bytes, value_bytes;
};

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad_ints){__VA_ARGS__})
#endif

// Four positions' keys go into their lanes of a tile, four columns at a time.
static void tile_four_keys(const float *keys, long stride, long width, float *lanes) {
    long i = 0;
    for (quad q[4]; i + 4 <= width; i += 4) {
        for (int row = 0; row < 4; row++) memcpy(q + row, keys + row * stride + i, sizeof *q);
        const quad low[] = {SHUFFLE(q[0], q[1], 0, 4, 1, 5), SHUFFLE(q[2], q[3], 0, 4, 1, 5)};
        const quad high[] = {SHUFFLE(q[0], q[1], 2, 6, 3, 7), SHUFFLE(q[2], q[3], 2, 6, 3, 7)};
        q[0] = SHUFFLE(low[0], low[1], 0, 1, 4, 5), q[1] = SHUFFLE(low[0], low[1], 2, 3, 6, 7);
        q[2] = SHUFFLE(high[0], high[1], 0, 1, 4, 5), q[3] = SHUFFLE(high[0], high[1], 2, 3, 6, 7);
        for (int row = 0; row < 4; row++) memcpy(lanes + (i + row) * TILE, q + row, sizeof *q);
    }
    for (; i < width; i++)
        for (int row = 0; row < 4; row++) lanes[i * TILE + row] = keys[row * stride + i];
}

static void tile_head(const struct attention *op, long batch, long head, struct head_tiles *tiles) {
    float *keys = (float *)tiles->keys, *values = (float *)tiles->values;
    const long width = tiles->key_width, in_fours = op->keys.tokens / 4 * 4;
    memset(keys + (tiles->capacity - TILE) * width, 0, TILE * width * sizeof *keys);
    for (long position = 0; position < op->keys.tokens; position++) {
        const float *key = row_of(&op->keys, batch, head, position);
        float *lane = keys + position / TILE * width * TILE + position % TILE;
        if (position >= in_fours)
            for (long i = 0; i < width; i++) lane[i * TILE] = key[i];
        else if (position % 4 == 0) tile_four_keys(key, op->keys.token_stride, width, lane);
        const float *value = row_of(&op->values, batch, head, position);
        for (long column = 0; column < tiles->value_width; column += TILE) {
            float *row = values + column * tiles->capacity + position * TILE;
            long left = tiles->value_width - column;
            if (left >= TILE) memcpy(row, value + column, TILE * sizeof *row);
            else
                for (long i = 0; i < TILE; i++) row[i] = i < left ? value[column + i] : 0;
        }
    }
}

static struct query query_at(const struct attention *op, long batch, long head, long token) {
    return (struct query){
        .vector = row_of(&op->queries, batch, head, token),
        .end = op->keys.tokens - (op->causal ? op->queries.tokens - 1 - token : 0),
        .mask = op->mask.data ? row_of(&op->mask, batch, head, token) : NULL,
        .sink = op->sinks ? op->sinks[head] : -INFINITY,
        .out = row_of(&op->out, batch, head, token),
    };
}

static void attend_part(const void *context, long index, void *scratch) {
    const struct attention_job *job = context;
    const struct attention *op = &job->op;
    const long part = index % job->parts, head = index / job->parts % op->keys.heads;
    const long batch = index / job->parts / op->keys.heads;
    const long shared_by = op->queries.heads / op->keys.heads;
    const long rows = shared_by * op->queries.tokens;
    struct query_panel panel = {.head = job->shape, .scale = op->scale};
    panel.head.keys = scratch;
    panel.head.values = panel.head.keys + job->key_bytes;
    tile_head(op, batch, head, &panel.head);
    for (long first = part * FLOAT_PANEL; first < rows; first += job->parts * FLOAT_PANEL) {
        panel.count = smaller(FLOAT_PANEL, rows - first);
        for (long row = first; row < first + panel.count; row++)
            panel.queries[row - first] =
                query_at(op, batch, head * shared_by + row % shared_by, row / shared_by);
        attend(&panel, (float *)(panel.head.values + job->value_bytes));
    }
}

bool run_attention(struct attention op) {
    const long heads = op.keys.batch * op.keys.heads;
    const long capacity = pieces(op.keys.tokens, TILE) * TILE;
    const long rows = op.queries.heads / op.keys.heads * op.queries.tokens;
    struct attention_job job = {
        .op = op,
        // Each part tiles the head again, so it needs enough queries to pay for that.
        .parts = smaller(pieces(4 * thread_count(), heads), pieces(rows, 96)),
        .shape = {NULL, NULL, capacity, op.keys.width, op.values.width, FLOAT32},
        .key_bytes = capacity * op.keys.width * sizeof(float),
        .value_bytes = capacity * pieces(op.values.width, TILE) * TILE * sizeof(float),
    };
    size_t scratch =
        job.key_bytes + job.value_bytes + attend_scratch_bytes(op.keys.width, capacity);
    long cost = capacity * op.keys.width * (1 + rows / job.parts / 16);
    return run_job((struct job){attend_part, &job, heads * job.parts, cost, scratch});
}
