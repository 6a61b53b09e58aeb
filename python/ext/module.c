/* recoup._engine: the C engine's Python binding, and the hot path of recording and replay. */
#include "ext/base/binding.h"

#include "base/checksum.h"
#include "ext/base/dense.h"
#include "ext/base/tensor.h"
#include "ext/tape/mark.h"
#include "ext/types/system.h"

static int take_from(PyObject *source, const char *name, PyObject **slot) {
    PyObject *object = PyObject_GetAttrString(source, name);
    if (!object) return -1;
    Py_XDECREF(*slot);
    *slot = object;
    return 0;
}

static PyObject *configure(PyObject *module, PyObject *source) {
    (void)module;
#define TAKE(name)                                                                                 \
    if (take_from(source, #name, &TORCH(name)) < 0) return NULL;
    TORCH_OBJECTS(TAKE)
#undef TAKE
    Py_RETURN_NONE;
}

static PyObject *checksum(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *address = NULL;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "On", &address, &bytes)) return NULL;
    const void *data = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    return PyLong_FromUnsignedLongLong(data && bytes > 0 ? rc_checksum(0, data, bytes) : 0);
}

static PyObject *same_bytes(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *first = NULL;
    PyObject *second = NULL;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "OOn", &first, &second, &bytes)) return NULL;
    const void *a = PyLong_AsVoidPtr(first);
    const void *b = PyLong_AsVoidPtr(second);
    if (PyErr_Occurred()) return NULL;
    return PyBool_FromLong(a && b && bytes > 0 && memcmp(a, b, (size_t)bytes) == 0);
}

static PyObject *flatten(PyObject *module, PyObject *result) {
    (void)module;
    PyObject *tensors = PyList_New(0);
    if (tensors && flatten_result(result, tensors) < 0) Py_CLEAR(tensors);
    return tensors;
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_O, "Takes the PyTorch objects that the extension works with."},
    {"checksum", checksum, METH_VARARGS, "The checksum of host memory: address, bytes."},
    {"same_bytes", same_bytes, METH_VARARGS, "Compares host memory: two addresses, bytes."},
    {"flatten", flatten, METH_O, "The tensors in an operator's result."},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "recoup._engine",
                                        .m_size = -1, .m_methods = functions};

static int intern_names(void) {
#define INTERN(name)                                                                               \
    NAME(name) = PyUnicode_InternFromString(#name);                                                \
    if (!NAME(name)) return -1;
    ATTRIBUTE_NAMES(INTERN)
#undef INTERN
    return 0;
}

PyMODINIT_FUNC PyInit__engine(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    if (intern_names() < 0 || add_heap_functions(module) < 0 || add_ledger_types(module) < 0 ||
        add_call_type(module) < 0 || add_ticket_type(module) < 0 ||
        add_operator_functions(module) < 0 || add_planner_type(module) < 0 ||
        add_weight_types(module) < 0 || add_dense_functions(module) < 0 ||
        add_system_functions(module) < 0 || add_mark_functions(module) < 0 ||
        add_fingerprint_functions(module) < 0)
        Py_CLEAR(module);
    return module;
}
