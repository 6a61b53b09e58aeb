/* What the parts of the extension share. The extension sees PyTorch only through Python objects. */
#ifndef RECOUP_BINDING_H
#define RECOUP_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/memory.h"
#include "ext/base/names.h"
#include "recoup.h"

typedef struct shared_objects {
#define DECLARE(name) PyObject *name;
    struct {
        TORCH_OBJECTS(DECLARE)
    } torch;
    struct {
        ATTRIBUTE_NAMES(DECLARE)
    } names;
#undef DECLARE
    PyTypeObject *Ledger, *Client, *Tier, *Call, *Ticket, *Planner;
} shared_objects;

extern shared_objects binding;

#define TORCH(name) (binding.torch.name)
#define NAME(name) (binding.names.name)
#define CALL(function, ...) PyObject_CallFunctionObjArgs(function, __VA_ARGS__, NULL)
#define METHOD0(object, name) PyObject_CallMethodObjArgs((PyObject *)(object), NAME(name), NULL)
#define METHOD(object, name, ...)                                                                  \
    PyObject_CallMethodObjArgs((PyObject *)(object), NAME(name), __VA_ARGS__, NULL)

/* These consume `object`, which may be NULL after an error, and return -1 on an error. */
long long take_integer(PyObject *object);
int take_truth(PyObject *object);
int take_nothing(PyObject *object);

/* A converter for "O&", from an address to a pointer to a function. */
int parse_function(PyObject *address, void *function);

/* Raises the exception that goes with a failed status, and returns NULL. */
PyObject *raise_status(recoup_status status);

/* The end of every type's tp_dealloc. */
void free_instance(PyObject *self);

/* Each part adds its types and functions to the module. */
int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type);
int add_fingerprint_functions(PyObject *module);
int add_heap_functions(PyObject *module);
int add_ledger_types(PyObject *module);
int add_client_types(PyObject *module);
int add_call_type(PyObject *module);
int add_ticket_type(PyObject *module);
int add_operator_functions(PyObject *module);
int add_planner_type(PyObject *module);
int add_weight_types(PyObject *module);

#endif
