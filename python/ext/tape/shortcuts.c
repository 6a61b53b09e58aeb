#include "ext/tape/shortcuts.h"

#include "ext/base/dense.h"

enum { WORD_BYTES = 8, LEAST_SUMMED_BYTES = 513 /* as in checksums.column_sums */ };

/* Handed over by recoup/_pytorch/bridge.py. */
static struct {
    PyObject *view, *to, *to_copy, *strided, *int64, *rows_of;
} torch;

static bool is_ordinary(PyObject *tensor) {
    return is_dense(tensor) && take_truth(PyObject_CallNoArgs(TORCH(mode_count))) == 0;
}

/* The storage's first `bytes`, in one dimension and another dtype. */
static PyObject *flat_view(PyObject *tensor, PyObject *dtype, long long bytes) {
    geometry own;
    if (geometry_read(tensor, &own) < 0) return NULL;
    PyObject *flat = NULL;
    if (bytes > 0 && bytes % own.element_bytes == 0 && bytes <= storage_size(tensor))
        flat = PyObject_CallFunction(TORCH(restride), "O(L)(i)L", tensor, bytes / own.element_bytes,
                                     1, -PyLong_AsLongLong(own.offset));
    geometry_clear(&own);
    PyObject *typed = flat ? CALL(torch.view, flat, dtype) : NULL;
    Py_XDECREF(flat);
    return typed;
}

PyObject *shortcut_reinterpret(PyObject *tensor, const geometry *view) {
    long long span_bytes = geometry_span_bytes(view);
    if (!span_bytes || !PyLong_CheckExact(view->offset) || !is_ordinary(tensor)) return NULL;
    long long bytes = (PyLong_AsLongLong(view->offset) * view->element_bytes) + span_bytes;
    PyObject *flat = flat_view(tensor, view->dtype, bytes);
    PyObject *result =
        flat ? CALL(TORCH(restride), flat, view->size, view->stride, view->offset) : NULL;
    Py_XDECREF(flat);
    return result;
}

PyObject *shortcut_rows(PyObject *tensor, long long from, long long until) {
    int32_t device_index = -1;
    int64_t bytes = 0;
    if (!is_ordinary(tensor) || !dense_read_storage(tensor, &device_index, &bytes)) return NULL;
    until = RC_MIN(until, bytes);
    if (device_index < 0 || until - from < LEAST_SUMMED_BYTES || (from | until) % WORD_BYTES)
        return NULL;
    PyObject *words = flat_view(tensor, torch.int64, until);
    PyObject *layout =
        words ? PyObject_CallFunction(torch.rows_of, "L", (until - from) / WORD_BYTES) : NULL;
    PyObject *rows =
        layout ? PyObject_CallFunction(TORCH(restride), "OOOL", words, PyTuple_GetItem(layout, 0),
                                       PyTuple_GetItem(layout, 1), from / WORD_BYTES)
               : NULL;
    Py_XDECREF(layout);
    Py_XDECREF(words);
    return rows;
}

static PyObject *option(PyObject *kwargs, PyObject *name, Py_ssize_t *count) {
    PyObject *value = kwargs ? PyDict_GetItem(kwargs, name) : NULL;
    *count += value != NULL;
    return value == Py_None ? NULL : value;
}

/* Under autocast, two operations in five are `_to_copy`, which has no binding of its own. But
 * `to(copy=True)` leads straight to it. */
static PyObject *to_copy(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    Py_ssize_t count = 0;
    PyObject *dtype = option(kwargs, NAME(dtype), &count);
    PyObject *device = option(kwargs, NAME(device), &count);
    if (device && PyDict_GetItemString(kwargs, "layout") == torch.strided) count++;
    PyObject *tensor = PyTuple_Size(args) == 1 ? PyTuple_GetItem(args, 0) : NULL;
    if (!tensor || !dtype || count != PyDict_Size(kwargs) || !is_ordinary(tensor))
        return PyObject_Call(torch.to_copy, args, kwargs);
    return device ? CALL(torch.to, tensor, device, dtype, Py_False, Py_True)
                  : CALL(torch.to, tensor, dtype, Py_False, Py_True);
}

static PyObject *connect_shortcuts(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "OOOOOO", &torch.view, &torch.to, &torch.to_copy, &torch.strided,
                          &torch.int64, &torch.rows_of))
        return NULL;
    Py_INCREF(args); /* keeps the objects in `torch` alive until the process ends */
    Py_RETURN_NONE;
}

int add_shortcut_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"connect_shortcuts", connect_shortcuts, METH_VARARGS, "Hands over what they call."},
        {"to_copy", (PyCFunction)(void (*)(void))to_copy, METH_VARARGS | METH_KEYWORDS,
         "aten._to_copy, with its arguments parsed faster."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
