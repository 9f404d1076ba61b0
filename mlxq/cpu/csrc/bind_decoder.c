#include "arguments.h"
#include "decoder.h"

static const char CAPSULE[] = "mlxq.block";

// A block is checked once, and holds its arrays for as long as it lives.
struct held_block {
    struct block block;
    struct views views;
};

static void free_block(PyObject *capsule) {
    struct held_block *held = PyCapsule_GetPointer(capsule, CAPSULE);
    release(&held->views);
    PyMem_Free(held);
}

static bool is_sized(struct matrix matrix, long rows, long columns) {
    return matrix.rows == rows && matrix.columns == columns;
}

static bool block_fits(const struct block *b) {
    const long width = b->query.columns, inner = b->up.rows;
    return b->head_width > 0 && b->head_width % 2 == 0 && b->window >= 0 && b->key.rows > 0 &&
           b->key.rows % b->head_width == 0 && b->query.rows % b->key.rows == 0 &&
           b->key.columns == width && is_sized(b->value, b->key.rows, width) &&
           is_sized(b->output, width, b->query.rows) && is_sized(b->gate, inner, width) &&
           is_sized(b->up, inner, width) && is_sized(b->down, width, inner);
}

static PyObject *bind_block(PyObject *module, PyObject *arguments) {
    PyObject *m[7], *norms[4];
    struct block block;
    int traditional;
    if (!PyArg_ParseTuple(arguments, "(OOOOOOO)(OOOO)llffp", m, m + 1, m + 2, m + 3, m + 4, m + 5,
                          m + 6, norms, norms + 1, norms + 2, norms + 3, &block.head_width,
                          &block.window, &block.eps, &block.scale, &traditional))
        return NULL;
    struct held_block *held = PyMem_Calloc(1, sizeof *held);
    if (!held) return PyErr_NoMemory();
    struct views *views = &held->views;
    struct matrix *matrices[] = {&block.query, &block.key, &block.value, &block.output,
                                 &block.gate,  &block.up,  &block.down};
    for (int i = 0; i < 7; i++) *matrices[i] = take_matrix(views, m[i], READ);
    require(block_fits(&block), "the shapes of a block do not agree");
    block.attention_norm = take_array(views, norms[0], "f", block.query.columns, READ);
    block.mlp_norm = take_array(views, norms[1], "f", block.query.columns, READ);
    block.query_norm = take_array(views, norms[2], "f", block.head_width, OPTIONAL);
    block.key_norm = take_array(views, norms[3], "f", block.head_width, OPTIONAL);
    block.traditional = traditional;
    held->block = block;
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(held, CAPSULE, free_block);
    if (!capsule) {
        release(views);
        PyMem_Free(held);
    }
    return capsule;
}

struct layer {
    const struct block *block;
    struct cache cache;
    struct views views;
};

static void take_layer(struct layer *layer, PyObject *tuple, struct step step, long width,
                       long turns) {
    PyObject *capsule, *keys, *values;
    if (!require(PyTuple_Check(tuple), "a layer must be a tuple") ||
        !PyArg_ParseTuple(tuple, "OOO", &capsule, &keys, &values))
        return;
    struct held_block *held = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!held) return;
    const struct block *block = layer->block = &held->block;
    require(width == block->query.columns && turns == step.tokens * block->head_width,
            "the input does not fit the block");
    layer->cache.keys = take_array(&layer->views, keys, "e", ANY, WRITE);
    const long capacity = layer->cache.capacity = last_count(&layer->views) / block->key.rows;
    require(capacity % TILE == 0 && step.offset >= 0 && step.offset <= capacity - step.tokens,
            "the cache has no room");
    long padded = block->key.rows / block->head_width * pieces(block->head_width, TILE) * TILE;
    layer->cache.values = take_array(&layer->views, values, "e", capacity * padded, WRITE);
}

static bool run_layers(const struct layer *layers, long count, struct step step, bool cache_only) {
    for (long i = 0; i < count; i++)
        if (!run_block(layers[i].block, layers[i].cache, step, cache_only && i == count - 1))
            return false;
    return true;
}

static PyObject *bind_run_blocks(PyObject *module, PyObject *arguments) {
    PyObject *tuples, *x, *turns;
    struct step step;
    int cache_only;
    if (!PyArg_ParseTuple(arguments, "O!OOlp", &PyTuple_Type, &tuples, &x, &turns, &step.offset,
                          &cache_only))
        return NULL;
    const long count = PyTuple_GET_SIZE(tuples);
    struct layer *layers = PyMem_Calloc(count, sizeof *layers);
    if (!layers) return PyErr_NoMemory();
    struct views views = {0};
    step.x = take_array(&views, x, "f", ANY, WRITE);
    const long width = last_width(&views);
    step.tokens = last_count(&views) / width;
    step.turns = take_array(&views, turns, "f", ANY, READ);
    for (long i = 0; i < count; i++)
        take_layer(layers + i, PyTuple_GET_ITEM(tuples, i), step, width, last_count(&views));
    bool done = true;
    COMPUTE(done = run_layers(layers, count, step, cache_only))
    for (long i = 0; i < count; i++) release(&layers[i].views);
    PyMem_Free(layers);
    return finish(&views, done);
}

PyMethodDef decoder_methods[] = {
    {"block", bind_block, METH_VARARGS, NULL},
    {"run_blocks", bind_run_blocks, METH_VARARGS, NULL},
    {0},
};
