/* Tells in microseconds whether anything has changed in the attributes of a block's modules. */
#include "base/hash.h"
#include "ext/base/dense.h"

/* The levels that are hashed: the list of attribute dicts, one dict, and two levels of containers
 * inside that dict. */
enum { MOST_DEPTH = 4 };

static uint64_t mix_object(uint64_t hash, PyObject *object, int depth);

static uint64_t mix_tensor(uint64_t hash, PyObject *tensor) {
    hash = rc_mix(hash, (uintptr_t)tensor);
    if (!is_dense(tensor)) return hash;
    int needs_grad = take_truth(PyObject_GetAttr(tensor, NAME(requires_grad)));
    return rc_mix(hash + (uint64_t)needs_grad, dense_storage_id(tensor));
}

static uint64_t mix_dict(uint64_t hash, PyObject *dict, int depth) {
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t next = 0; PyDict_Next(dict, &next, &key, &value);)
        hash = mix_object(rc_mix(hash, (uintptr_t)key), value, depth);
    return hash;
}

static uint64_t mix_sequence(uint64_t hash, PyObject *sequence, int depth) {
    bool is_list = PyList_CheckExact(sequence);
    for (Py_ssize_t i = 0; i < (is_list ? PyList_Size(sequence) : PyTuple_Size(sequence)); i++)
        hash = mix_object(
            hash, is_list ? PyList_GetItem(sequence, i) : PyTuple_GetItem(sequence, i), depth);
    return hash;
}

static uint64_t mix_set(uint64_t hash, PyObject *set) {
    PyObject *members = PySet_Size(set) ? PySequence_Tuple(set) : NULL;
    if (members) hash = mix_sequence(hash, members, 0);
    Py_XDECREF(members);
    return hash + 3;
}

/* Numbers and strings are hashed by value, since the user's code may replace them with equal
 * objects. */
static uint64_t mix_object(uint64_t hash, PyObject *object, int depth) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (PyLong_CheckExact(object)) return rc_mix(hash, PyLong_AsUnsignedLongLongMask(object));
    if (PyUnicode_CheckExact(object)) return rc_mix(hash, (uint64_t)PyObject_Hash(object));
    if (PyFloat_CheckExact(object)) {
        union {
            double number;
            uint64_t bits;
        } value = {PyFloat_AsDouble(object)};
        return rc_mix(hash, value.bits);
    }
    if (type == TORCH(Tensor) || type == TORCH(Parameter)) return mix_tensor(hash, object);
    if (depth && PyDict_Check(object)) return mix_dict(hash + 1, object, depth - 1);
    if (depth && (PyList_CheckExact(object) || PyTuple_CheckExact(object)))
        return mix_sequence(hash + 2, object, depth - 1);
    if (depth && PyAnySet_CheckExact(object)) return mix_set(hash, object);
    return rc_mix(hash, (uintptr_t)object);
}

static PyObject *fingerprint(PyObject *module, PyObject *tables) {
    (void)module;
    uint64_t hash = mix_object(0, tables, MOST_DEPTH);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(hash);
}

int add_fingerprint_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"fingerprint", fingerprint, METH_O, "A hash of what a list of dicts holds."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
