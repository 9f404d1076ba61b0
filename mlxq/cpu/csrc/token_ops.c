// The instructions that work on one token's frame.
#include "program.h"

// Where an input of COMBINE has a row's values.
static const float *row_in(const float *x, long varies, long row, long columns) {
    return x + (varies & BY_ROW ? row * (varies & BY_COLUMN ? columns : 1) : 0);
}

static void combine(const struct instruction *op, const float *a, const float *b, float *out) {
    const long columns = op->sizes[1], a_varies = op->sizes[2], b_varies = op->sizes[3];
    for (long row = 0; row * columns < op->out.width; row++)
        isa->combine(op->sizes[0], row_in(a, a_varies, row, columns), a_varies & BY_COLUMN,
                     row_in(b, b_varies, row, columns), b_varies & BY_COLUMN, columns,
                     out + row * columns);
}

// x[terms][columns] to out[columns]
static void sum(const float *x, long terms, long columns, float *out) {
    memmove(out, x, columns * sizeof *x);
    for (long term = 1; term < terms; term++) {
        if (columns == 1) *out += x[term];
        else isa->combine(ADD, out, true, x + term * columns, true, columns, out);
    }
}

static void softmax(const float *x, long width, float *out) {
    float peak = -INFINITY, total = 0;
    for (long i = 0; i < width; i++) peak = x[i] > peak ? x[i] : peak;
    isa->combine(SUBTRACT, x, true, &peak, false, width, out);
    isa->activate(EXP, out, NULL, width, out);
    for (long i = 0; i < width; i++) total += out[i];
    isa->combine(DIVIDE, out, true, &total, false, width, out);
}

// As mx.argpartition. The shorter side of `kth` is kept sorted, from the end of `order` inwards.
static void partition(const float *x, long width, long kth, float *order) {
    const bool from_top = kth >= width / 2;
    const long kept = from_top ? width - kth : kth + 1, way = from_top ? -1 : 1;
    float *end = from_top ? order + width - 1 : order;
#define KEY(place) (way * x[index_within(end[(place) * way], width)])
    float worst = 0;  // of those kept
    for (long i = 0; i < width; i++) {
        const float key = way * x[i];
        long place = i;
        if (i >= kept && key < worst) end[i * way] = end[(place = kept - 1) * way];
        if (place < kept)
            for (; place > 0 && key < KEY(place - 1); place--)
                end[place * way] = end[(place - 1) * way];
        end[place * way] = i;
        if (place < kept) worst = KEY(smaller(i, kept - 1));
    }
#undef KEY
}

void run_on_token(const struct instruction *op, const struct batch *batch, long token) {
    const float *x = floats_of(batch, op->in[0], token), *y = floats_of(batch, op->in[1], token);
    float *out = floats_of(batch, op->out, token);
    const long width = op->out.width, row = op->sizes[0];
    switch (op->op) {
    case NORM:
        for (long i = 0; i < width; i += row)
            isa->norm(x + i, y, floats_of(batch, op->in[2], token), op->number, op->sizes[1], row,
                      out + i);
        break;
    case ACTIVATE: isa->activate(op->sizes[0], x, NULL, width, out); break;
    case COMBINE: combine(op, x, y, out); break;
    case SUM:
        for (long i = 0; i < width; i += row) sum(x + i * op->sizes[1], op->sizes[1], row, out + i);
        break;
    case SOFTMAX:
        for (long i = 0; i < width; i += row) softmax(x + i, row, out + i);
        break;
    case PARTITION:
        for (long i = 0; i < width; i += row) partition(x + i, row, op->sizes[1], out + i);
        break;
    case TAKE:
        for (long i = 0; i < width; i++) out[i] = x[index_within(y[i], op->in[0].width)];
        break;
    case JOIN:
        memmove(out, x, op->in[0].width * sizeof *x);
        memmove(out + op->in[0].width, y, op->in[1].width * sizeof *y);
        break;
    case ROPE:
        if (out != x) memmove(out, x, width * sizeof *x);
        for (long i = 0; i < width; i += row)
            isa->rope(out + i, y, op->in[1].width / 2, op->sizes[1], out + i);
        break;
    default: store_token(op, batch, token);
    }
}
