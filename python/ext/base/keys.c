#include "ext/base/keys.h"

/* libc10's own functions. Through Python they would take longer than recording an operation. */
static struct {
    bool (*is_included)(uint16_t key);
    void (*set_included)(uint16_t key, bool included);
    bool (*is_excluded)(uint16_t key);
    void (*set_excluded)(uint16_t key, bool excluded);
} c10;

static uint16_t operator_key, factory_key, view_key;

bool keys_switch(bool on) {
    if (!operator_key) return false;
    bool was_on = c10.is_included(operator_key);
    if (was_on != on || c10.is_included(factory_key) != on) {
        c10.set_included(operator_key, on);
        c10.set_included(factory_key, on);
    }
    return was_on;
}

void keys_include_factories(void) {
    if (factory_key) c10.set_included(factory_key, true);
}

bool keys_exclude(uint16_t key, bool excluded) {
    bool was_excluded = c10.is_excluded(key);
    if (was_excluded != excluded) c10.set_excluded(key, excluded);
    return was_excluded;
}

bool keys_exclude_views(bool excluded) { return keys_exclude(view_key, excluded); }

static PyObject *connect_keys(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&O&O&H", parse_function, &c10.is_included, parse_function,
                          &c10.set_included, parse_function, &c10.is_excluded, parse_function,
                          &c10.set_excluded, &view_key))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *borrow_keys(PyObject *module, PyObject *args) {
    (void)module;
    return PyArg_ParseTuple(args, "HH", &operator_key, &factory_key) ? Py_NewRef(Py_None) : NULL;
}

int add_key_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"connect_keys", connect_keys, METH_VARARGS, "Four functions of libc10, and the view key."},
        {"borrow_keys", borrow_keys, METH_VARARGS,
         "The key for operators, and that for factories."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
