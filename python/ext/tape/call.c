#include "ext/tape/call.h"

int call_fail(Call *call, const char *what, PyObject *details) {
    PyObject *name = details ? PyUnicode_FromString(what) : NULL;
    PyObject *error = name ? METHOD(call, explain, name, details) : NULL;
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(name);
    Py_XDECREF(details);
    return -1;
}
