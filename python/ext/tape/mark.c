#include "ext/tape/mark.h"

#include "ext/base/dense.h"
#include "ext/base/keys.h"
#include "ext/base/operator.h"
#include "ext/base/tensor.h"

/* Handed over by recoup/_pytorch/moving.py. */
static struct {
    uint16_t key;
    unsigned long long bit;
    PyObject *other_uses, *in_slots, *no_torch_function;
} mark;

/* Whether an operator can use the tensor at once: it is no streamed weight, or is in its own turn
 * (see `Home.is_own_turn`). Returns 0 for a tensor that is not dense, so that Python decides.
 * Returns -1 on an error. */
static int is_ready(PyObject *tensor) {
    if (!is_dense(tensor)) return 0;
    if (!(dense_keys(tensor) & mark.bit)) return 1;
    PyObject *id = PyLong_FromUnsignedLongLong(dense_storage_id(tensor));
    if (!id) return -1;
    PyObject *thread = PyDict_GetItem(mark.in_slots, id);
    Py_DECREF(id);
    if (!thread) return 0;
    if (PyLong_AsUnsignedLong(thread) == PyThread_get_thread_ident()) return 1;
    long long pass = take_integer(PyObject_CallNoArgs(TORCH(backward_pass)));
    return PyErr_Occurred() ? -1 : pass >= 0;
}

static int are_ready(PyObject *args, PyObject *kwargs) {
    PyObject *all = kwargs ? Py_BuildValue("ON", args, PyDict_Values(kwargs)) : Py_NewRef(args);
    PyObject *tensors = all ? PyList_New(0) : NULL;
    int ready = tensors && flatten_result(all, tensors) == 0 ? 1 : -1;
    for (Py_ssize_t i = 0; ready > 0 && i < PyList_Size(tensors); i++)
        ready = is_ready(PyList_GetItem(tensors, i));
    Py_XDECREF(tensors);
    Py_XDECREF(all);
    return ready;
}

static PyObject *kernel(PyObject *name, PyObject *args, PyObject *kwargs) {
    int ready = are_ready(args, kwargs);
    if (ready <= 0)
        return ready ? NULL : CALL(mark.other_uses, name, args, kwargs ? kwargs : Py_None);
    const operator_info *info = operator_of(name);
    PyObject *guard = info ? guard_enter(mark.no_torch_function) : NULL;
    if (!guard) return NULL;
    bool was_excluded = keys_exclude(mark.key, true);
    PyObject *result = PyObject_Call(info->callable, args, kwargs);
    keys_exclude(mark.key, was_excluded);
    guard_leave(guard);
    return result;
}

static PyObject *make_mark_kernel(PyObject *module, PyObject *name) {
    static PyMethodDef definition = {"mark_kernel", (PyCFunction)(void (*)(void))kernel,
                                     METH_VARARGS | METH_KEYWORDS, NULL};
    return PyCFunction_NewEx(&definition, name, module);
}

static PyObject *connect_mark(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "HKOO!O", &mark.key, &mark.bit, &mark.other_uses, &PyDict_Type,
                          &mark.in_slots, &mark.no_torch_function))
        return NULL;
    Py_INCREF(args); /* keeps the parsed objects alive for as long as the process runs */
    Py_RETURN_NONE;
}

int add_mark_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"connect_mark", connect_mark, METH_VARARGS, "Hands over what the mark's kernel needs."},
        {"make_mark_kernel", make_mark_kernel, METH_O, "The mark's kernel for the named operator."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
