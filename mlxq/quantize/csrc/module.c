/* The Python entry points. Each checks every buffer's size before a pointer is used. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "grid.h"

/* Whether `buffer` is exactly rows x columns aligned items. */
static int holds(const Py_buffer *buffer, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t item) {
    Py_ssize_t count, bytes;
    return rows > 0 && columns > 0 && !__builtin_mul_overflow(rows, columns, &count) &&
           !__builtin_mul_overflow(count, item, &bytes) && buffer->len == bytes &&
           (uintptr_t)buffer->buf % (uintptr_t)item == 0;
}

static int valid_bits(int bits) { return bits >= 1 && bits <= 8; }

static float top_code(int bits) { return (float)((1 << bits) - 1); }

static PyObject *finish(int valid, Py_buffer *buffers, int count) {
    for (int i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the arrays do not match the given shape");
    Py_RETURN_NONE;
}

static PyObject *py_search_groups(PyObject *self, PyObject *args) {
    enum { WEIGHT, IMPORTANCE, TRIMS, CODES, SCALES, BIASES, COUNT };
    Py_buffer b[COUNT];
    Py_ssize_t rows, columns, group;
    int bits, storage, refits;
    if (!PyArg_ParseTuple(args, "y*y*y*w*w*w*nnniii", &b[0], &b[1], &b[2], &b[3], &b[4], &b[5],
                          &rows, &columns, &group, &bits, &storage, &refits))
        return NULL;
    Py_ssize_t trims = b[TRIMS].len / 8;
    int valid = valid_bits(bits) && group > 0 && group <= MAX_GROUP && columns % group == 0 &&
                holds(&b[WEIGHT], rows, columns, 4) && holds(&b[IMPORTANCE], 1, columns, 4) &&
                holds(&b[TRIMS], trims, 2, 4) && holds(&b[CODES], rows, columns, 1) &&
                holds(&b[SCALES], rows, columns / group, 4) &&
                holds(&b[BIASES], rows, columns / group, 4);
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        search_groups(b[WEIGHT].buf, b[IMPORTANCE].buf, rows, columns, group, top_code(bits),
                      storage, b[TRIMS].buf, trims, refits, b[CODES].buf, b[SCALES].buf,
                      b[BIASES].buf);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, b, COUNT);
}

static PyObject *py_round_groups(PyObject *self, PyObject *args) {
    enum { WEIGHT, ORDER, PIVOTS, SPREAD, GAINS, DIRECTIONS, TRIMS, TABLE, CODES, SCALES, BIASES,
           COUNT };
    Py_buffer b[COUNT];
    Py_ssize_t rows, group;
    int below, above, refits, storage;
    Levels l;
    if (!PyArg_ParseTuple(args, "y*(y*y*y*y*y*)(y*y*iiii(ffff))w*w*w*nn", &b[0], &b[1], &b[2],
                          &b[3], &b[4], &b[5], &b[6], &b[7], &below, &above, &refits, &storage,
                          &l.low, &l.top, &l.precision, &l.least_step, &b[8], &b[9], &b[10], &rows,
                          &group))
        return NULL;
    Py_ssize_t columns = b[ORDER].len / 4, rank = columns ? b[GAINS].len / 4 / columns : 0;
    Py_ssize_t trims = b[TRIMS].len / 8, table = b[TABLE].len / 4;
    int valid = group > 0 && group <= MAX_GROUP && group % TILE == 0 && columns % group == 0 &&
                rank <= MAX_RANK && rank % TILE == 0 && holds(&b[ORDER], 1, columns, 4) &&
                holds(&b[WEIGHT], rows, columns, 4) && holds(&b[PIVOTS], 1, columns, 4) &&
                holds(&b[SPREAD], columns, group, 4) && holds(&b[TRIMS], trims, 2, 4) &&
                (!table || holds(&b[TABLE], 1, table, 4)) && holds(&b[GAINS], columns, rank, 4) &&
                holds(&b[DIRECTIONS], columns, rank, 4) &&
                holds(&b[CODES], rows, columns, 4) && holds(&b[SCALES], rows, columns / group, 4) &&
                holds(&b[BIASES], rows, columns / group, 4);
    const int32_t *order = b[ORDER].buf;
    for (Py_ssize_t i = 0; valid && i < columns; i++) valid = order[i] >= 0 && order[i] < columns;
    if (valid) {
        Factor factor = {order, b[PIVOTS].buf, b[SPREAD].buf, b[GAINS].buf, b[DIRECTIONS].buf,
                         columns, group, rank};
        Grids grids = {b[TRIMS].buf, b[TABLE].buf, trims, table, below, above, refits, storage, l};
        Py_BEGIN_ALLOW_THREADS
        round_groups(b[WEIGHT].buf, rows, &factor, &grids, b[CODES].buf, b[SCALES].buf,
                     b[BIASES].buf);
        Py_END_ALLOW_THREADS
    }
    return finish(valid, b, COUNT);
}

static PyObject *py_round_with_feedback(PyObject *self, PyObject *args) {
    enum { VALUES, TARGETS, SCALES, BIASES, SPREAD, CODES, COUNT };
    Py_buffer b[COUNT];
    Py_ssize_t count, rows;
    Levels l;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*nn(ffff)", &b[0], &b[1], &b[2], &b[3], &b[4], &b[5],
                          &count, &rows, &l.low, &l.top, &l.precision, &l.least_step))
        return NULL;
    int valid = count <= MAX_GROUP && rows % ROWS == 0 &&
                holds(&b[VALUES], count, rows, 4) && holds(&b[SCALES], count, rows, 4) &&
                holds(&b[BIASES], count, rows, 4) && holds(&b[SPREAD], count, count, 4) &&
                holds(&b[TARGETS], count, rows, 4) && holds(&b[CODES], count, rows, 4);
    if (valid)
        round_with_feedback(b[VALUES].buf, b[TARGETS].buf, b[SCALES].buf, b[BIASES].buf,
                            b[SPREAD].buf, count, rows, l, b[CODES].buf);
    return finish(valid, b, COUNT);
}

static PyObject *py_descend_codes(PyObject *self, PyObject *args) {
    enum { GRADIENT, SCALES, HESSIAN, CODES, COUNT };
    Py_buffer b[COUNT];
    Py_ssize_t count, rows;
    Levels l;
    if (!PyArg_ParseTuple(args, "y*y*y*w*nn(ffff)", &b[0], &b[1], &b[2], &b[3], &count, &rows,
                          &l.low, &l.top, &l.precision, &l.least_step))
        return NULL;
    int valid = count <= MAX_GROUP && rows % ROWS == 0 &&
                holds(&b[GRADIENT], count, rows, 4) && holds(&b[SCALES], 1, rows, 4) &&
                holds(&b[HESSIAN], count, count, 4) && holds(&b[CODES], count, rows, 4);
    if (valid)
        descend_codes(b[GRADIENT].buf, b[CODES].buf, b[SCALES].buf, b[HESSIAN].buf, count, rows, l);
    return finish(valid, b, COUNT);
}

static PyMethodDef methods[] = {
    {"search_groups", py_search_groups, METH_VARARGS, NULL},
    {"round_groups", py_round_groups, METH_VARARGS, NULL},
    {"round_with_feedback", py_round_with_feedback, METH_VARARGS, NULL},
    {"descend_codes", py_descend_codes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_search", NULL, -1, methods};

PyMODINIT_FUNC PyInit__search(void) { return PyModule_Create(&module); }
