/* Like an extension that torch.utils.cpp_extension builds, it links PyTorch's Python library and
 * reaches a tensor with no operator. PyTorch's own headers would take a minute to compile. */
#include <Python.h>

extern PyObject *THPVariableClass;

/* Returns the address of a tensor's data, by a way that Python's subclasses cannot see. */
static PyObject *address_of(PyObject *module, PyObject *tensor) {
    (void)module;
    PyObject *base = (PyObject *)((PyTypeObject *)THPVariableClass)->tp_base;
    return PyObject_CallMethod(base, "data_ptr", "O", tensor);
}

PyMODINIT_FUNC PyInit_pointer_writer(void) {
    static PyMethodDef functions[] = {{"address_of", address_of, METH_O, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pointer_writer",
                                     .m_methods = functions};
    return PyModule_Create(&definition);
}
