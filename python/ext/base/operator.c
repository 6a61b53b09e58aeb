#include "ext/base/operator.h"

#include "base/hash.h"

enum { BUCKETS = 512 };

/* A hash table keyed by the operator's address, since its __hash__ is written in Python. */
static operator_info *buckets[BUCKETS];

static int describe(operator_info *info) {
    PyObject *description = CALL(TORCH(describe), info->key);
    if (!description) return -1;
    PyObject *function = NULL;
    PyObject *callable = NULL;
    PyObject *keywords = NULL;
    unsigned long long name = 0;
    unsigned long long written = 0;
    unsigned long long statistics = 0;
    int kind = 0;
    int parsed = PyArg_ParseTuple(description, "OOKIiKOKiii", &function, &callable, &name,
                                  &info->traits, &kind, &written, &keywords, &statistics,
                                  &info->training, &info->sized_by, &info->along);
    if (parsed) {
        Py_XDECREF(info->function);
        Py_XDECREF(info->callable);
        Py_XDECREF(info->written_keywords);
        info->function = Py_NewRef(function);
        info->callable = Py_NewRef(callable);
        info->written_keywords = Py_NewRef(keywords);
        info->name = name;
        info->written = written;
        info->statistics = statistics;
        info->kind = (recoup_op_kind)kind;
        info->is_stale = false;
    }
    Py_DECREF(description);
    return parsed ? 0 : -1;
}

const operator_info *operator_of(PyObject *key) {
    operator_info **bucket = &buckets[rc_mix(0, (uintptr_t)key) % BUCKETS];
    operator_info *info = *bucket;
    while (info && info->key != key) info = info->next;
    if (!info) {
        if (!RC_NEW(info, 1)) {
            PyErr_NoMemory();
            return NULL;
        }
        *info = (operator_info){.key = Py_NewRef(key), .is_stale = true, .next = *bucket};
        *bucket = info;
    }
    return info->is_stale && describe(info) < 0 ? NULL : info;
}

static PyObject *forget_operators(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    for (size_t i = 0; i < BUCKETS; i++)
        for (operator_info *info = buckets[i]; info; info = info->next) info->is_stale = true;
    Py_RETURN_NONE;
}

int add_operator_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"forget_operators", forget_operators, METH_NOARGS, "Has each operator described again."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
