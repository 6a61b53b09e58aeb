/* Routes operations from PyTorch's dispatcher to a tape. No other file depends on how. */
#include "ext/base/keys.h"
#include "ext/tape/call.h"
#include "ext/tape/outside.h"
#include "ext/tape/retry.h"

/* What receives this thread's operations: a Call, or a function that runs them. Both fields are
 * borrowed references. */
typedef struct listener {
    PyObject *object;
    PyObject
        *compiler_state; /* this thread's dict, in which torch.compile notes that it is at work */
} listener;

static _Thread_local listener current;

static bool is_compiling(PyObject *compiler_state) {
    PyObject *context = PyDict_GetItem(compiler_state, NAME(compile_context));
    return context && context != Py_None;
}

/* A factory such as `zeros` arrives here before any dispatch mode that the block has entered. The
 * mode may change the result, so the factory is not recorded. */
static int is_meant_for_mode(const operator_info *info) {
    if (!(info->traits & IS_FACTORY)) return 0;
    return take_truth(PyObject_CallNoArgs(TORCH(mode_count)));
}

static PyObject *run_outside(const operator_info *info, PyObject *args, PyObject *kwargs) {
    PyObject *drawing = outside_prepare(info, args, kwargs);
    if (!drawing) return NULL;
    attempt work = {NULL, info->callable, args, kwargs, drawing == Py_None ? NULL : drawing};
    PyObject *result = retry_operator(info, &work);
    Py_DECREF(drawing);
    return result;
}

static PyObject *run_unheard(const operator_info *info, PyObject *args, PyObject *kwargs) {
    PyObject *compiler_state = PyObject_CallNoArgs(TORCH(compiler_state));
    if (!compiler_state) return NULL;
    bool is_watched = outside_is_watched() && !is_compiling(compiler_state);
    Py_DECREF(compiler_state);
    if (!is_watched) return PyObject_Call(info->function, args, kwargs);
    if (!outside_handler() || retry_is_inside_operator() || (info->traits & IS_VIEW))
        return run_outside(info, args, kwargs);
    PyObject *handler = Py_NewRef(outside_handler());
    PyObject *result = CALL(handler, info->function, args, kwargs ? kwargs : Py_None);
    Py_DECREF(handler);
    return result;
}

static PyObject *hand_over(const operator_info *info, PyObject *args, PyObject *kwargs) {
    if (!current.object || retry_is_inside_operator()) return run_unheard(info, args, kwargs);
    int passes = is_compiling(current.compiler_state) ? 1 : is_meant_for_mode(info);
    if (passes) return passes < 0 ? NULL : PyObject_Call(info->function, args, kwargs);
    if (PyObject_TypeCheck(current.object, binding.Call))
        return call_dispatch((Call *)current.object, info, args, kwargs);
    return CALL(current.object, info->function, args, kwargs ? kwargs : Py_None);
}

static PyObject *kernel(PyObject *name, PyObject *args, PyObject *kwargs) {
    keys_switch(false);
    const operator_info *info = operator_of(name);
    if (kwargs && !PyDict_Size(kwargs)) kwargs = NULL;
    PyObject *result = info ? hand_over(info, args, kwargs) : NULL;
    keys_switch(current.object || outside_is_watched());
    return result;
}

static PyObject *make_kernel(PyObject *module, PyObject *name) {
    static PyMethodDef definition = {"kernel", (PyCFunction)(void (*)(void))kernel,
                                     METH_VARARGS | METH_KEYWORDS, NULL};
    return PyCFunction_NewEx(&definition, name, module);
}

PyObject *intercept(PyObject *object, PyObject *function, PyObject *args, PyObject *kwargs) {
    listener outer = current;
    listener inner = {object, object ? PyObject_CallNoArgs(TORCH(compiler_state)) : NULL};
    if (object && !inner.compiler_state) return NULL;
    current = inner;
    bool was_on = keys_switch(object || outside_is_watched());
    PyObject *result = PyObject_Call(function, args, kwargs);
    keys_switch(was_on);
    current = outer;
    Py_XDECREF(inner.compiler_state);
    return result;
}

static PyObject *listen(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *object = NULL;
    PyObject *function = NULL;
    if (!PyArg_ParseTuple(arguments, "OO", &object, &function)) return NULL;
    PyObject *nothing = PyTuple_New(0);
    PyObject *result = intercept(object == Py_None ? NULL : object, function, nothing, NULL);
    Py_DECREF(nothing);
    return result;
}

static PyObject *watch_between_steps(PyObject *module, PyObject *function) {
    (void)module;
    outside_watch_between_steps(function == Py_None ? NULL : function);
    Py_RETURN_NONE;
}

static PyObject *handle_outside(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *handler = NULL;
    PyObject *drawing = NULL;
    if (!PyArg_ParseTuple(arguments, "OO", &handler, &drawing) ||
        outside_set_handler(handler == Py_None ? NULL : handler, drawing) < 0)
        return NULL;
    if (handler != Py_None) keys_switch(true);
    Py_RETURN_NONE;
}

static PyObject *run_handled(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *function = NULL;
    PyObject *args = NULL;
    PyObject *kwargs = NULL;
    if (!PyArg_ParseTuple(arguments, "OO!O", &function, &PyTuple_Type, &args, &kwargs)) return NULL;
    const operator_info *info = operator_of(function);
    return info ? run_outside(info, args, kwargs == Py_None ? NULL : kwargs) : NULL;
}

int add_intercept_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"make_kernel", make_kernel, METH_O, "What the dispatcher calls for the named operator."},
        {"listen", listen, METH_VARARGS, "Calls a function, with a handler for its operations."},
        {"watch_between_steps", watch_between_steps, METH_O, "What may free memory, or None."},
        {"handle_outside", handle_outside, METH_VARARGS, "Who runs operations outside the blocks."},
        {"run_handled", run_handled, METH_VARARGS, "How that handler runs one."},
        {0},
    };
    return add_key_functions(module) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
