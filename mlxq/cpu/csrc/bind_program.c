#include "arguments.h"
#include "program.h"

static const char CAPSULE[] = "mlxq.program";

// A program is checked once, and holds its arrays for as long as it lives.
struct program {
    long count, shape_count;
    long frame_width, result_width, state_width;
    long before_result;  // the instructions that can run without one
    struct head_shape *shapes;
    struct instruction *instructions;
    struct views *views;  // one for each instruction
};

static void free_program(struct program *program) {
    for (long i = 0; program->views && i < program->count; i++) release(program->views + i);
    PyMem_Free(program->views);
    PyMem_Free(program->instructions);
    PyMem_Free(program->shapes);
    PyMem_Free(program);
}

static void free_capsule(PyObject *capsule) {
    free_program(PyCapsule_GetPointer(capsule, CAPSULE));
}

static bool is_within(long size, long least, long most) { return size >= least && size <= most; }
static bool divides(long part, long whole) { return part > 0 && whole > 0 && whole % part == 0; }

static bool parse_tuple(PyObject *tuple, const char *format, ...) {
    if (!require(PyTuple_Check(tuple), "a tuple is needed")) return false;
    va_list places;
    va_start(places, format);
    const bool parsed = PyArg_VaParse(tuple, format, places);
    va_end(places);
    return parsed;
}

// None, a pair of an offset and a width, or a constant array.
static struct operand take_operand(const struct program *program, struct views *views,
                                   PyObject *object) {
    struct operand operand = {0};
    if (object == Py_None) return operand;
    if (!PyTuple_Check(object)) {
        operand.constant = take_array(views, object, "f", ANY, READ);
        operand.width = last_count(views);
        require(operand.width <= LONGEST_SIDE, "a constant is too large");
    } else if (parse_tuple(object, "ll", &operand.offset, &operand.width)) {
        require(operand.offset == IN_RESULT
                    ? operand.width == program->result_width
                    : is_within(operand.offset, 0, program->frame_width) &&
                          is_within(operand.width, 1, program->frame_width - operand.offset),
                "an operand is outside the frame");
    }
    return operand;
}

static bool combines(long width, long varies, long rows, long columns) {
    return width == (varies & BY_ROW ? rows : 1) * (varies & BY_COLUMN ? columns : 1);
}

static bool attention_fits(const struct program *program, const struct instruction *op) {
    if (op->sizes[0] >= program->shape_count) return false;
    const struct head_shape shape = program->shapes[op->sizes[0]];
    const long x = op->in[0].width, y = op->in[1].width, heads = x / shape.key_width;
    if (op->op == STORE)
        return x == shape.heads * shape.key_width && y == shape.heads * shape.value_width;
    return divides(shape.heads * shape.key_width, x) && (!y || y == heads) &&
           op->out.width == heads * shape.value_width;
}

static bool delta_rule_fits(const struct program *program, const struct instruction *op) {
    const long keys = op->in[1].width, decays = op->in[3].width, heads = op->in[4].width;
    const long key_width = op->sizes[1], out = op->out.width;
    return op->in[0].width == keys && divides(key_width, keys) && op->in[2].width == out &&
           divides(keys / key_width, heads) && divides(heads, out) &&
           (decays == heads || decays == heads * key_width) &&
           op->sizes[0] + out * key_width <= program->state_width;
}

static bool fits(const struct program *program, const struct instruction *op) {
    const long out = op->out.width, x = op->in[0].width, y = op->in[1].width, z = op->in[2].width;
    const long *sizes = op->sizes, row = sizes[0];
    const bool by_rows = x == out && divides(row, out);
    const struct matrix *matrix = &op->matrix;
    switch (op->op) {
    case NORM: return by_rows && (!y || y == row) && (!z || z == row);
    case ACTIVATE: return x == out && out && sizes[0] < ACTIVATIONS;
    case COMBINE:
        return sizes[0] < COMBINATIONS && divides(sizes[1], out) &&
               combines(x, sizes[2], out / sizes[1], sizes[1]) &&
               combines(y, sizes[3], out / sizes[1], sizes[1]);
    case SUM: return divides(row, out) && sizes[1] && x == out * sizes[1];
    case SOFTMAX: return by_rows;
    case PARTITION: return by_rows && sizes[1] < row;
    case TAKE: return x && y && y == out;
    case JOIN: return x && y && x + y == out;
    case ROPE: return by_rows && divides(2, y) && y <= row;
    case STORE:
    case ATTEND: return attention_fits(program, op);
    case PRODUCT:
        return divides(matrix->rows, out) && (!y || y == out / matrix->rows) &&
               (x == matrix->columns || x == out / matrix->rows * matrix->columns);
    case CONVOLVE:
        return x == out && divides(x, y) && y > x && sizes[0] + y - x <= program->state_width;
    case DELTA_RULE: return delta_rule_fits(program, op);
    default: return false;
    }
}

static void take_instruction(struct program *program, long index, PyObject *tuple) {
    struct instruction *op = program->instructions + index;
    struct views *views = program->views + index;
    PyObject *out, *in[MOST_INPUTS], *matrix;
    int kind;
    if (!parse_tuple(tuple, "iO(OOOOO)(llll)fO", &kind, &out, in, in + 1, in + 2, in + 3, in + 4,
                     op->sizes, op->sizes + 1, op->sizes + 2, op->sizes + 3, &op->number, &matrix))
        return;
    op->op = kind;
    op->out = take_operand(program, views, out);
    bool uses_result = op->out.offset == IN_RESULT;
    for (int i = 0; i < MOST_INPUTS; i++) {
        op->in[i] = take_operand(program, views, in[i]);
        uses_result |= op->in[i].offset == IN_RESULT;
    }
    if (uses_result) program->before_result = smaller(program->before_result, index);
    if (op->op == PRODUCT) op->matrix = take_matrix(views, matrix, READ);
    for (int i = 0; i < MOST_SIZES; i++)
        require(is_within(op->sizes[i], 0, INT32_MAX), "a size is out of range");
    if (require(!op->out.constant, "a constant cannot be written"))
        require(fits(program, op), "the shapes of an instruction do not agree");
}

static void take_shape(struct head_shape *shape, PyObject *tuple) {
    enum { MOST = 1 << 14 };  // heads, or the width of one
    if (parse_tuple(tuple, "lll", &shape->heads, &shape->key_width, &shape->value_width))
        require(is_within(shape->heads, 1, MOST) && is_within(shape->key_width, 1, MOST) &&
                    is_within(shape->value_width, 1, MOST),
                "a cache's heads are empty or too large");
}

static PyObject *bind_program(PyObject *module, PyObject *arguments) {
    PyObject *instructions, *shapes;
    struct program given = {0};
    if (!PyArg_ParseTuple(arguments, "O!O!lll", &PyTuple_Type, &instructions, &PyTuple_Type,
                          &shapes, &given.frame_width, &given.result_width, &given.state_width) ||
        !require(is_within(given.frame_width, 1, LONGEST_SIDE) &&
                     is_within(given.result_width, 1, LONGEST_SIDE) && given.state_width >= 0,
                 "a program's widths are out of range"))
        return NULL;
    struct program *program = PyMem_Malloc(sizeof *program);
    if (!program) return PyErr_NoMemory();
    *program = given;
    program->count = program->before_result = PyTuple_GET_SIZE(instructions);
    program->shape_count = PyTuple_GET_SIZE(shapes);
    program->shapes = PyMem_Calloc(program->shape_count, sizeof *program->shapes);
    program->instructions = PyMem_Calloc(program->count, sizeof *program->instructions);
    program->views = PyMem_Calloc(program->count, sizeof *program->views);
    if (!program->shapes || !program->instructions || !program->views) PyErr_NoMemory();
    for (long i = 0; i < program->shape_count && !PyErr_Occurred(); i++)
        take_shape(program->shapes + i, PyTuple_GET_ITEM(shapes, i));
    for (long i = 0; i < program->count && !PyErr_Occurred(); i++)
        take_instruction(program, i, PyTuple_GET_ITEM(instructions, i));
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(program, CAPSULE, free_capsule);
    if (!capsule) free_program(program);
    return capsule;
}

static void take_cache(struct kv_cache *cache, struct views *views, PyObject *tuple,
                       struct head_shape shape, const struct sequence *sequence) {
    PyObject *keys, *values;
    if (!parse_tuple(tuple, "OOl", &keys, &values, &cache->start)) return;
    cache->keys = take_array(views, keys, "ef", ANY, WRITE);
    cache->type = last_type(views);
    cache->capacity = last_count(views) / shape.heads / shape.key_width;
    require(cache->capacity % TILE == 0 && is_within(cache->start, 0, sequence->offset) &&
                sequence->offset - cache->start <= cache->capacity - sequence->count,
            "the cache has no room");
    const long padded = shape.heads * pieces(shape.value_width, TILE) * TILE;
    const char *format = cache->type == FLOAT16 ? "e" : "f";
    cache->values = take_array(views, values, format, cache->capacity * padded, WRITE);
}

// It has `views` for its state, and then for each of its caches.
static void take_sequence(struct sequence *sequence, struct views *views, PyObject *tuple,
                          const struct program *program) {
    PyObject *state, *caches;
    if (!parse_tuple(tuple, "llOO!", &sequence->count, &sequence->offset, &state, &PyTuple_Type,
                     &caches) ||
        !require(is_within(sequence->count, 1, INT32_MAX) &&
                     is_within(sequence->offset, 0, INT32_MAX) &&
                     PyTuple_GET_SIZE(caches) == program->shape_count,
                 "a sequence does not fit the program")) {
        sequence->count = 0;
        return;
    }
    if (program->state_width)
        sequence->state = take_array(views, state, "f", program->state_width, WRITE);
    for (long i = 0; i < program->shape_count; i++)
        take_cache(sequence->caches + i, views + 1 + i, PyTuple_GET_ITEM(caches, i),
                   program->shapes[i], sequence);
}

static PyObject *bind_run_program(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *tuples, *frames, *result;
    long count;
    if (!PyArg_ParseTuple(arguments, "OlO!OO", &capsule, &count, &PyTuple_Type, &tuples, &frames,
                          &result))
        return NULL;
    const struct program *program = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!program) return NULL;
    const long texts = PyTuple_GET_SIZE(tuples), views_each = 1 + program->shape_count;
    struct sequence *sequences = PyMem_Calloc(texts, sizeof *sequences);
    struct kv_cache *caches = PyMem_Calloc(texts * program->shape_count, sizeof *caches);
    struct views *held = PyMem_Calloc(texts * views_each, sizeof *held), views = {0};
    if (!sequences || !caches || !held) PyErr_NoMemory();
    struct batch batch = {program->shapes, sequences, texts, .frame_width = program->frame_width,
                          .result_width = program->result_width};
    for (long i = 0; i < texts && !PyErr_Occurred(); i++) {
        sequences[i].first = batch.tokens;
        sequences[i].caches = caches + i * program->shape_count;
        take_sequence(sequences + i, held + i * views_each, PyTuple_GET_ITEM(tuples, i), program);
        batch.tokens += sequences[i].count;
    }
    require(is_within(batch.tokens, 1, INT32_MAX), "a batch is empty or too large");
    batch.frames = take_array(&views, frames, "f", batch.tokens * batch.frame_width, WRITE);
    batch.result =
        take_array(&views, result, "f", batch.tokens * batch.result_width, WRITE | OPTIONAL);
    require(is_within(count, 0, batch.result ? program->count : program->before_result),
            "too many instructions are asked for");
    bool done = true;
    COMPUTE(done = run_program(program->instructions, count, &batch))
    for (long i = 0; held && i < texts * views_each; i++) release(held + i);
    PyMem_Free(held);
    PyMem_Free(caches);
    PyMem_Free(sequences);
    return finish(&views, done);
}

PyMethodDef program_methods[] = {
    {"program", bind_program, METH_VARARGS, NULL},
    {"run_program", bind_run_program, METH_VARARGS, NULL},
    {0},
};
