// Python buffers as checked pointers. Nothing else in this folder trusts a shape from Python.
//
// After a fault, an exception is set and later calls do nothing, so a caller checks once.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "float_ops.h"
#include "isa.h"

enum { MAX_VIEWS = 9, ANY = -1 };
enum { LONGEST_SIDE = 1 << 26 };  // which keeps every product of sizes within 63 bits
enum access { READ = 0, WRITE = 1, OPTIONAL = 2 };  // None gives NULL

// Keeps the buffers alive until they are released.
struct views {
    int count;
    Py_buffer held[MAX_VIEWS];
};

// Raises ValueError unless `condition` holds. True if there has been no fault so far.
bool require(bool condition, const char *message);

// A contiguous array of `count` items, or ANY. `formats` lists struct codes; "" takes any bytes.
void *take_array(struct views *views, PyObject *object, const char *formats, long count,
                 int access);

// The number of items in the array taken last, and the size of its last axis.
long last_count(const struct views *views);
long last_width(const struct views *views);

// Of the array taken last, which was one of "feH". NumPy holds bfloat16 as the last of these.
enum float_type last_type(const struct views *views);

struct tensor take_tensor(struct views *views, PyObject *object, int access);
struct matrix take_matrix(struct views *views, PyObject *tuple, int access);
bool require_packing(int bits, int group);

// Releases the buffers, and returns None or, after a fault, NULL.
PyObject *finish(struct views *views, bool had_memory);
void release(struct views *views);

// Runs the statement without the GIL, unless there has been a fault.
#define COMPUTE(...)                                                    \
    if (!PyErr_Occurred()) {                                            \
        Py_BEGIN_ALLOW_THREADS __VA_ARGS__; Py_END_ALLOW_THREADS        \
    }

// The module's functions, by the file that binds them; _kernels.pyi gives their signatures.
extern PyMethodDef float_op_methods[], matrix_methods[], program_methods[];
