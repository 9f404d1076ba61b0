#include "float_ops.h"

#include "attend.h"
#include "pool.h"

enum { ACTIVATION_RUN = 2048 };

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

struct attention_job {
    struct attention op;
    long parts;  // threads that share one key head's queries
    struct head_tiles shape;
    size_t key_bytes, value_bytes;
};

static void tile_head(const struct attention *op, long batch, long head, struct head_tiles *tiles) {
    float *keys = (float *)tiles->keys, *values = (float *)tiles->values;
    const long width = tiles->key_width;
    memset(keys + (tiles->capacity - TILE) * width, 0, TILE * width * sizeof *keys);
    for (long position = 0; position < op->keys.tokens; position++) {
        const float *key = row_of(&op->keys, batch, head, position);
        float *lane = keys + position / TILE * width * TILE + position % TILE;
        for (long i = 0; i < width; i++) lane[i * TILE] = key[i];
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
