/* The Python binding of weights' files and homes. Whatever may wait runs without the GIL. */
#include "ext/types/store.h"

typedef struct WeightFile {
    PyObject_HEAD recoup_weight_file *file;
} WeightFile;

PyTypeObject *home_type;
static PyTypeObject *file_type;

int parse_address(PyObject *number, void *address) {
    *(void **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

/* WeightFile(folder), or WeightFile(path, descriptor) for a checkpoint */
static PyObject *file_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    (void)kwargs;
    const char *path = NULL;
    int descriptor = -1;
    if (!PyArg_ParseTuple(args, "y|i", &path, &descriptor)) return NULL;
    WeightFile *self = (WeightFile *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    recoup_status status = descriptor < 0 ? recoup_weight_file_new(path, &self->file)
                                          : recoup_weight_file_open(descriptor, path, &self->file);
    if (status == RECOUP_OK) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return raise_status(status);
}

static void file_dealloc(PyObject *self) {
    recoup_weight_file_free(((WeightFile *)self)->file);
    free_instance(self);
}

/* Takes `home` by address, because the call that fills it in is evaluated as the `status`
 * argument. */
static PyObject *wrap_home(recoup_status status, recoup_home **home) {
    if (status != RECOUP_OK) return raise_status(status);
    Home *self = (Home *)PyType_GenericAlloc(home_type, 0);
    if (self)
        self->home = *home;
    else
        recoup_home_free(*home);
    return (PyObject *)self;
}

/* Both take the GIL back. */
static PyObject *home_after(PyThreadState *state, recoup_status status, recoup_home **home) {
    PyEval_RestoreThread(state);
    return wrap_home(status, home);
}

static PyObject *none_after(PyThreadState *state, recoup_status status) {
    PyEval_RestoreThread(state);
    return status == RECOUP_OK ? Py_NewRef(Py_None) : raise_status(status);
}

static PyObject *file_map(PyObject *self, PyObject *args) {
    unsigned long long offset = 0;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "Kn", &offset, &bytes)) return NULL;
    recoup_home *home = NULL;
    return wrap_home(recoup_home_map(((WeightFile *)self)->file, offset, bytes, &home), &home);
}

static PyObject *file_write(PyObject *self, PyObject *args) {
    void *data = NULL;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "O&n", parse_address, &data, &bytes)) return NULL;
    recoup_home *home = NULL;
    PyThreadState *state = PyEval_SaveThread();
    return home_after(state, recoup_home_write(((WeightFile *)self)->file, data, bytes, &home),
                      &home);
}

static PyObject *file_reserve(PyObject *self, PyObject *args) {
    void *like = NULL;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "O&n", parse_address, &like, &bytes)) return NULL;
    recoup_home *home = NULL;
    return wrap_home(recoup_home_reserve(((WeightFile *)self)->file, like, bytes, &home), &home);
}

static PyObject *file_rewrite(PyObject *self, PyObject *args) {
    Home *home = NULL;
    if (!PyArg_ParseTuple(args, "O!", home_type, &home)) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    return none_after(state, recoup_home_rewrite(home->home, ((WeightFile *)self)->file));
}

static PyObject *borrow_home(PyObject *module, PyObject *args) {
    (void)module;
    void *data = NULL;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "O&n", parse_address, &data, &bytes)) return NULL;
    recoup_home *home = NULL;
    return wrap_home(recoup_home_borrow(data, bytes, &home), &home);
}

static PyObject *pin_home(PyObject *module, PyObject *args) {
    (void)module;
    int device = 0;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "in", &device, &bytes)) return NULL;
    recoup_home *home = NULL;
    PyThreadState *state = PyEval_SaveThread();
    return home_after(state, recoup_home_pin(device, bytes, &home), &home);
}

static PyObject *count_pages(PyObject *module, PyObject *args) {
    (void)module;
    void *data = NULL;
    Py_ssize_t bytes = 0;
    int drop = 0;
    if (!PyArg_ParseTuple(args, "O&np", parse_address, &data, &bytes, &drop)) return NULL;
    recoup_pages pages = recoup_pages_count(data, bytes, drop);
    if (!pages.is_known) Py_RETURN_NONE;
    return Py_BuildValue("nn", (Py_ssize_t)pages.read_bytes, (Py_ssize_t)pages.written_bytes);
}

static PyObject *home_address(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromVoidPtr(recoup_home_data(((Home *)self)->home));
}

static PyObject *home_copy(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    recoup_home *copy = NULL;
    return wrap_home(recoup_home_copy(((Home *)self)->home, &copy), &copy);
}

static PyObject *home_store(PyObject *self, PyObject *address) {
    void *data = NULL;
    if (!parse_address(address, (void *)&data)) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    return none_after(state, recoup_home_store(((Home *)self)->home, data));
}

static PyObject *home_load(PyObject *self, PyObject *for_writing) {
    PyThreadState *state = PyEval_SaveThread();
    return none_after(state, recoup_home_load(((Home *)self)->home, for_writing == Py_True));
}

static PyObject *home_unload(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    recoup_home_unload(((Home *)self)->home);
    Py_RETURN_NONE;
}

static void home_dealloc(PyObject *self) {
    recoup_home_free(((Home *)self)->home);
    free_instance(self);
}

int add_simple_type(PyObject *module, const char *name, size_t bytes, newfunc make,
                    destructor destroy, PyMethodDef *methods, PyTypeObject **type) {
    PyType_Slot slots[] = {
        {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {make ? Py_tp_new : 0, make}, {0}};
    unsigned flags = Py_TPFLAGS_DEFAULT | (make ? 0 : Py_TPFLAGS_DISALLOW_INSTANTIATION);
    return add_type(module, &(PyType_Spec){name, (int)bytes, 0, flags, slots}, type);
}

int add_home_types(PyObject *module) {
    static PyMethodDef functions[] = {
        {"borrow_home", borrow_home, METH_VARARGS, "Ordinary memory: address, bytes."},
        {"pin_home", pin_home, METH_VARARGS, "New pinned memory: CUDA ordinal, bytes."},
        {"count_pages", count_pages, METH_VARARGS, "Bytes read and written: address, bytes, drop."},
        {0}};
    static PyMethodDef of_file[] = {{"map", file_map, METH_VARARGS, NULL},
                                    {"write", file_write, METH_VARARGS, NULL},
                                    {"reserve", file_reserve, METH_VARARGS, NULL},
                                    {"rewrite", file_rewrite, METH_VARARGS, NULL},
                                    {0}};
    static PyMethodDef of_home[] = {{"address", home_address, METH_NOARGS, NULL},
                                    {"store", home_store, METH_O, NULL},
                                    {"load", home_load, METH_O, NULL},
                                    {"unload", home_unload, METH_NOARGS, NULL},
                                    {"__copy__", home_copy, METH_NOARGS, NULL},
                                    {0}};
    if (add_simple_type(module, "recoup._engine.WeightFile", sizeof(WeightFile), file_new,
                        file_dealloc, of_file, &file_type) < 0 ||
        add_simple_type(module, "recoup._engine.Home", sizeof(Home), NULL, home_dealloc, of_home,
                        &home_type) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
