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
    require(kind >= SILU && kind < ACTIVATIONS, "unknown activation");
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

static bool is_state(struct tensor state, struct tensor keys, struct tensor values) {
    return has_shape(state, values.batch, values.heads, values.width, keys.width) &&
           (state.tokens == 1 || state.token_stride == state.width);
}

static bool delta_rule_fits(const struct delta_rule *op) {
    struct tensor k = op->keys, v = op->values;
    return has_shape(op->queries, v.batch, k.heads, v.tokens, k.width) && k.batch == v.batch &&
           k.tokens == v.tokens && k.heads > 0 && v.heads % k.heads == 0 &&
           has_shape(op->decays, v.batch, v.heads, v.tokens, k.width) &&
           has_shape(op->betas, v.batch, v.heads, v.tokens, 1) && is_state(op->before, k, v) &&
           is_state(op->after, k, v) && has_shape(op->out, v.batch, v.heads, v.tokens, v.width);
}

static PyObject *bind_delta_rule(PyObject *module, PyObject *arguments) {
    PyObject *a[8];
    if (!PyArg_ParseTuple(arguments, "OOOOOOOO", a, a + 1, a + 2, a + 3, a + 4, a + 5, a + 6,
                          a + 7))
        return NULL;
    struct views views = {0};
    struct delta_rule op;
    struct tensor *given[] = {&op.queries, &op.keys, &op.values, &op.decays, &op.betas, &op.before};
    for (int i = 0; i < 6; i++) *given[i] = take_tensor(&views, a[i], READ);
    op.after = take_tensor(&views, a[6], WRITE);
    op.out = take_tensor(&views, a[7], WRITE);
    require(delta_rule_fits(&op), "the shapes for the delta rule do not agree");
    COMPUTE(run_delta_rule(op))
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

static PyObject *bind_round_plainly(PyObject *module, PyObject *arguments) {
    PyObject *values, *words, *scales, *biases;
    struct plain_rounding op;
    if (!PyArg_ParseTuple(arguments, "OiiOOO", &values, &op.bits, &op.group, &words, &scales,
                          &biases) ||
        !require_packing(op.bits, op.group))
        return NULL;
    struct views views = {0};
    op.scales = take_array(&views, scales, "f", ANY, WRITE);
    op.groups = last_count(&views);
    op.biases = take_array(&views, biases, "f", op.groups, WRITE);
    op.codes = take_array(&views, words, "", op.groups * op.group * op.bits / 8, WRITE);
    op.values = take_array(&views, values, "feH", op.groups * op.group, READ);
    op.type = last_type(&views);
    COMPUTE(run_plain_rounding(op))
    return finish(&views, true);
}

static PyObject *bind_weight_losses(PyObject *module, PyObject *arguments) {
    PyObject *values, *stored, *squares, *outside;
    struct weights w = {0};
    if (!PyArg_ParseTuple(arguments, "OOfffffOO", &values, &stored, &w.unit, &w.least, &w.step,
                          &w.low, &w.high, &squares, &outside))
        return NULL;
    struct views views = {0};
    w.values = take_array(&views, values, "feH", ANY, READ);
    w.type = last_type(&views);
    w.count = last_count(&views);
    w.stored = take_array(&views, stored, "f", w.count, OPTIONAL);
    double *sums = take_array(&views, squares, "d", 3, WRITE);
    w.outside = take_array(&views, outside, "?", w.count, WRITE);
    bool had_memory = true;
    COMPUTE(had_memory = run_weight_losses(w, sums))
    return finish(&views, had_memory);
}

PyMethodDef float_op_methods[] = {
    {"norm", bind_norm, METH_VARARGS, NULL},
    {"activate", bind_activate, METH_VARARGS, NULL},
    {"rope", bind_rope, METH_VARARGS, NULL},
    {"delta_rule", bind_delta_rule, METH_VARARGS, NULL},
    {"attention", bind_attention, METH_VARARGS, NULL},
    {"round_plainly", bind_round_plainly, METH_VARARGS, NULL},
    {"weight_losses", bind_weight_losses, METH_VARARGS, NULL},
    {0},
};
