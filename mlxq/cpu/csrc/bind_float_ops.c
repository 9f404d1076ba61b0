#include "arguments.h"

static bool has_shape(struct tensor tensor, long batch, long heads, long tokens, long width) {
    return tensor.batch == batch && tensor.heads == heads && tensor.tokens == tokens &&
           tensor.width == width;
}

static PyObject *bind_norm(PyObject *module, PyObject *arguments) {
    PyObject *x, *weight, *bias, *out;
    struct norm op;
    int center;
    if (!PyArg_ParseTuple(arguments, "OOOfpO", &x, &weight, &bias, &op.eps, &center, &out))
        return NULL;
    struct views views = {0};
    op.center = center;
    op.x = take_array(&views, x, "f", ANY, READ);
    op.width = last_width(&views);
    op.rows = last_count(&views) / op.width;
    op.weight = take_array(&views, weight, "f", op.width, OPTIONAL);
    op.bias = take_array(&views, bias, "f", op.width, OPTIONAL);
    op.out = take_array(&views, out, "f", op.rows * op.width, WRITE);
    COMPUTE(run_norm(op))
    return finish(&views, true);
}

static PyObject *bind_activate(PyObject *module, PyObject *arguments) {
    PyObject *x, *times, *out;
    int kind;
    if (!PyArg_ParseTuple(arguments, "iOOO", &kind, &x, &times, &out)) return NULL;
    require(kind >= SILU && kind <= GELU_TANH, "unknown activation");
    struct views views = {0};
    struct activate op = {.kind = kind, .x = take_array(&views, x, "f", ANY, READ)};
    op.count = last_count(&views);
    op.times = take_array(&views, times, "f", op.count, OPTIONAL);
    op.out = take_array(&views, out, "f", op.count, WRITE);
    COMPUTE(run_activate(op))
    return finish(&views, true);
}

static PyObject *bind_rope(PyObject *module, PyObject *arguments) {
    PyObject *x, *turns, *out;
    int traditional;
    if (!PyArg_ParseTuple(arguments, "OOpO", &x, &turns, &traditional, &out)) return NULL;
    struct views views = {0};
    struct rope op = {.traditional = traditional};
    op.x = take_tensor(&views, x, READ);
    op.turns = take_tensor(&views, turns, READ);
    op.out = take_tensor(&views, out, WRITE);
    require(has_shape(op.out, op.x.batch, op.x.heads, op.x.tokens, op.x.width) &&
                has_shape(op.turns, op.x.batch, 1, op.x.tokens, op.turns.width) &&
                op.turns.width % 2 == 0 && op.turns.width <= op.x.width,
            "the shapes for rope do not agree");
    COMPUTE(run_rope(op))
    return finish(&views, true);
}

static bool attention_fits(const struct attention *op) {
    struct tensor q = op->queries, k = op->keys, v = op->values;
    return has_shape(k, q.batch, v.heads, v.tokens, q.width) && v.batch == q.batch && k.heads > 0 &&
           q.heads % k.heads == 0 && (!op->causal || q.tokens <= k.tokens) &&
           has_shape(op->out, q.batch, q.heads, q.tokens, v.width) &&
           (!op->mask.data || has_shape(op->mask, q.batch, q.heads, q.tokens, k.tokens));
}

static PyObject *bind_attention(PyObject *module, PyObject *arguments) {
    PyObject *queries, *keys, *values, *mask, *sinks, *out;
    struct attention op;
    int causal;
    if (!PyArg_ParseTuple(arguments, "OOOfpOOO", &queries, &keys, &values, &op.scale, &causal,
                          &mask, &sinks, &out))
        return NULL;
    struct views views = {0};
    op.causal = causal;
    op.queries = take_tensor(&views, queries, READ);
    op.keys = take_tensor(&views, keys, READ);
    op.values = take_tensor(&views, values, READ);
    op.mask = take_tensor(&views, mask, OPTIONAL);
    op.sinks = take_array(&views, sinks, "f", op.queries.heads, OPTIONAL);
    op.out = take_tensor(&views, out, WRITE);
    require(attention_fits(&op), "the shapes for attention do not agree");
    bool had_memory = true;
    COMPUTE(had_memory = run_attention(op))
    return finish(&views, had_memory);
}

PyMethodDef float_op_methods[] = {
    {"norm", bind_norm, METH_VARARGS, NULL},
    {"activate", bind_activate, METH_VARARGS, NULL},
    {"rope", bind_rope, METH_VARARGS, NULL},
    {"attention", bind_attention, METH_VARARGS, NULL},
    {0},
};
