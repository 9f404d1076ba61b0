#include "arguments.h"

#include "tiling.h"

bool require(bool condition, const char *message) {
    if (PyErr_Occurred()) return false;
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static Py_buffer *take(struct views *views, PyObject *object, const char *formats, int flags,
                       int access) {
    if (!require(views->count < MAX_VIEWS, "too many arrays")) return NULL;
    if (object == Py_None && access & OPTIONAL) return NULL;
    Py_buffer *view = &views->held[views->count];
    flags |= PyBUF_FORMAT | (access & WRITE ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object, view, flags)) return NULL;
    views->count++;
    bool typed = strlen(view->format) == 1 && strchr(formats, *view->format);
    require(typed || !*formats, "an array has the wrong type");
    require(view->ndim > 0 && view->len > 0, "an array is empty");
    return require((uintptr_t)view->buf % view->itemsize == 0, "an array is unaligned") ? view
                                                                                        : NULL;
}

long last_count(const struct views *views) {
    if (PyErr_Occurred()) return 1;
    return views->held[views->count - 1].len / views->held[views->count - 1].itemsize;
}

long last_width(const struct views *views) {
    if (PyErr_Occurred()) return 1;
    return views->held[views->count - 1].shape[views->held[views->count - 1].ndim - 1];
}

enum float_type last_type(const struct views *views) {
    const char format = PyErr_Occurred() ? 'f' : *views->held[views->count - 1].format;
    return format == 'f' ? FLOAT32 : format == 'e' ? FLOAT16 : BFLOAT16;
}

void *take_array(struct views *views, PyObject *object, const char *formats, long count,
                 int access) {
    Py_buffer *view = take(views, object, formats, PyBUF_C_CONTIGUOUS, access);
    if (!view) return NULL;
    long found = *formats ? view->len / view->itemsize : view->len;
    return require(count == ANY || found == count, "an array has the wrong size") ? view->buf
                                                                                  : NULL;
}

struct tensor take_tensor(struct views *views, PyObject *object, int access) {
    Py_buffer *view = take(views, object, "f", PyBUF_STRIDES, access);
    if (!view || !require(view->ndim == 4, "an array needs four axes")) return (struct tensor){0};
    Py_ssize_t *shape = view->shape, *strides = view->strides, size = sizeof(float);
    require(
        (strides[3] == size || shape[3] == 1) && (strides[0] | strides[1] | strides[2]) % size == 0,
        "an array's rows are not contiguous");
    return (struct tensor){view->buf, shape[0],          shape[1],          shape[2],
                           shape[3],  strides[0] / size, strides[1] / size, strides[2] / size};
}

bool require_packing(int bits, int group) {
    require(bits >= 2 && bits <= 8 && bits != 7, "bits must be 2, 3, 4, 5, 6 or 8");
    return require(group == 32 || group == 64 || group == 128, "a group must be 32, 64 or 128");
}

static bool require_format(int bits, int group, int type) {
    if (type == E8M0 || type == E4M3)
        return require(bits == 4 && group == (type == E8M0 ? 32 : 16), "this is no fp4 format");
    require(type >= FLOAT32 && type <= BFLOAT16, "unknown float type");
    return (bits || group) ? require_packing(bits, group) : !PyErr_Occurred();
}

struct matrix take_matrix(struct views *views, PyObject *tuple, int access) {
    struct matrix matrix = {0};
    PyObject *data, *bias, *factors;
    int type;
    if (!require(PyTuple_Check(tuple), "a matrix must be a tuple") ||
        !PyArg_ParseTuple(tuple, "OllliiiOO", &data, &matrix.experts, &matrix.rows, &matrix.columns,
                          &matrix.bits, &matrix.group, &type, &bias, &factors) ||
        !require_format(matrix.bits, matrix.group, type))
        return (struct matrix){0};
    if (matrix.bits)
        require(matrix.columns % larger(matrix.group, BLOCK) == 0,
                "the group does not divide the columns");
    if (!require(smaller(matrix.experts, smaller(matrix.rows, matrix.columns)) > 0 &&
                     larger(matrix.rows, matrix.columns) <= LONGEST_SIDE &&
                     matrix.experts <= LONGEST_SIDE / matrix.rows,
                 "a matrix is empty or too large"))
        return (struct matrix){0};
    matrix.type = type;
    matrix.data = take_array(views, data, "B", matrix.experts * expert_bytes(&matrix), access);
    matrix.bias = take_array(views, bias, "f", matrix.experts * matrix.rows, OPTIONAL);
    matrix.factors = take_array(views, factors, "f", matrix.experts, OPTIONAL);
    return matrix;
}

void release(struct views *views) {
    while (views->count) PyBuffer_Release(&views->held[--views->count]);
}

PyObject *finish(struct views *views, bool had_memory) {
    release(views);
    if (PyErr_Occurred()) return NULL;
    return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}
