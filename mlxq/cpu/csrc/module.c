// The module `mlxq.cpu._kernels`, and its settings.
#include "arguments.h"
#include "pool.h"

_Static_assert(sizeof(long) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the kernels need a 64-bit little-endian machine");

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int rank = 0; names && supported_isa(rank); rank++) {
        PyObject *name = PyUnicode_FromString(supported_isa(rank)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *configure(PyObject *module, PyObject *arguments) {
    int rank, threads;
    if (!PyArg_ParseTuple(arguments, "ii", &rank, &threads) ||
        !require(supported_isa(rank), "no such instruction set"))
        return NULL;
    isa = supported_isa(rank);
    set_thread_count(threads);
    Py_RETURN_NONE;
}

static PyObject *settings(PyObject *module, PyObject *unused) {
    return Py_BuildValue("si", isa->name, thread_count());
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"configure", configure, METH_VARARGS, NULL},
    {"settings", settings, METH_NOARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, float_op_methods) ||
                   PyModule_AddFunctions(module, matrix_methods) ||
                   PyModule_AddFunctions(module, program_methods)))
        Py_CLEAR(module);
    return module;
}
