#include "arguments.h"
#include "multiply.h"
#include "pool.h"
#include "tiling.h"

static struct stored take_stored(struct views *views, const struct matrix *matrix, long rows,
                                 PyObject *arrays, int access) {
    struct stored stored = {0};
    PyObject *weight, *scales, *biases;
    const long size = float_bytes(matrix->type), count = rows * matrix->columns;
    const char *parts = !matrix->bits ? "O" : is_fp4(matrix->type) ? "OO" : "OOO";
    if (PyErr_Occurred() || !PyArg_ParseTuple(arrays, parts, &weight, &scales, &biases))
        return stored;
    long weight_bytes = matrix->bits ? count * matrix->bits / 8 : count * size;
    stored.weight = take_array(views, weight, "", weight_bytes, access);
    if (matrix->bits)
        stored.scales = take_array(views, scales, "", count / matrix->group * size, access);
    if (matrix->bits && !is_fp4(matrix->type))
        stored.biases = take_array(views, biases, "", count / matrix->group * size, access);
    return stored;
}

static const int64_t *take_indices(struct views *views, PyObject *object, long count, long end) {
    const int64_t *indices = take_array(views, object, "lq", count, READ);
    bool in_range = true;
    for (long i = 0, found = last_count(views); indices && i < found; i++)
        in_range &= indices[i] >= 0 && indices[i] < end;
    require(in_range, "an index is out of range");
    return indices;
}

static PyObject *bind_tile(PyObject *module, PyObject *arguments) {
    PyObject *tuple, *arrays;
    if (!PyArg_ParseTuple(arguments, "OO!", &tuple, &PyTuple_Type, &arrays)) return NULL;
    struct views views = {0};
    struct matrix matrix = take_matrix(&views, tuple, WRITE);
    struct stored stored = take_stored(&views, &matrix, matrix.experts * matrix.rows, arrays, READ);
    COMPUTE(tile_matrix(&matrix, stored))
    return finish(&views, true);
}

static PyObject *bind_untile(PyObject *module, PyObject *arguments) {
    PyObject *tuple, *indices, *arrays;
    if (!PyArg_ParseTuple(arguments, "OOO!", &tuple, &indices, &PyTuple_Type, &arrays)) return NULL;
    struct views views = {0};
    struct matrix matrix = take_matrix(&views, tuple, READ);
    const int64_t *rows = take_indices(&views, indices, ANY, matrix.experts * matrix.rows);
    const long count = last_count(&views);
    struct stored stored = take_stored(&views, &matrix, count, arrays, WRITE);
    COMPUTE(untile_rows(&matrix, rows, count, stored))
    return finish(&views, true);
}

static PyObject *bind_dequantize(PyObject *module, PyObject *arguments) {
    PyObject *weight, *scales, *biases, *out;
    int bits, group;
    if (!PyArg_ParseTuple(arguments, "OOOiiO", &weight, &scales, &biases, &bits, &group, &out) ||
        !require_packing(bits, group))
        return NULL;
    struct views views = {0};
    const float *scale = take_array(&views, scales, "f", ANY, READ);
    const long groups = last_count(&views);
    const float *bias = take_array(&views, biases, "f", groups, READ);
    const uint8_t *codes = take_array(&views, weight, "", groups * group * bits / 8, READ);
    float *values = take_array(&views, out, "f", groups * group, WRITE);
    COMPUTE(dequantize(codes, scale, bias, bits, group, groups, values))
    return finish(&views, true);
}

// out[i] = x[sources[i]] @ matrix[experts[i]].T + its bias; without those two, row for row.
static bool multiply_rows(const struct matrix *matrix, const float *x, const int64_t *sources,
                          const int64_t *experts, long count, float *out) {
    struct route *routes = allocate(count * sizeof *routes);
    for (long i = 0; routes && i < count; i++)
        routes[i] = (struct route){x + (sources ? sources[i] : i) * matrix->columns,
                                   experts ? experts[i] : 0, i, 0};
    const struct product product = {matrix, out, matrix->rows};
    const bool done = routes && multiply(routes, count, &product, 1);
    free(routes);
    return done;
}

static PyObject *bind_multiply(PyObject *module, PyObject *arguments) {
    PyObject *tuple, *x, *out, *sources = NULL, *experts = NULL;
    if (!PyArg_ParseTuple(arguments, "OOO|(OO)", &tuple, &x, &out, &sources, &experts)) return NULL;
    struct views views = {0};
    struct matrix matrix = take_matrix(&views, tuple, READ);
    const float *inputs = take_array(&views, x, "f", ANY, READ);
    long count = last_count(&views) / last_width(&views);
    require(last_width(&views) == matrix.columns, "the input is not as wide as the matrix");
    const int64_t *rows = NULL, *chosen = NULL;
    if (sources) {
        rows = take_indices(&views, sources, ANY, count);
        count = last_count(&views);
        chosen = take_indices(&views, experts, count, matrix.experts);
    }
    float *results = take_array(&views, out, "f", count * matrix.rows, WRITE);
    bool had_memory = true;
    COMPUTE(had_memory = multiply_rows(&matrix, inputs, rows, chosen, count, results))
    return finish(&views, had_memory);
}

PyMethodDef matrix_methods[] = {
    {"tile", bind_tile, METH_VARARGS, NULL},
    {"untile", bind_untile, METH_VARARGS, NULL},
    {"dequantize", bind_dequantize, METH_VARARGS, NULL},
    {"multiply", bind_multiply, METH_VARARGS, NULL},
    {0},
};
