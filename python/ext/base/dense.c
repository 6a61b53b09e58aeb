#include "ext/base/dense.h"

/* Each takes the address of an at::Tensor, and returns 0 or an error. */
static struct {
    int32_t (*dim)(void *tensor, int64_t *count);
    int32_t (*sizes)(void *tensor, int64_t **sizes);
    int32_t (*strides)(void *tensor, int64_t **strides);
    int32_t (*storage_offset)(void *tensor, int64_t *offset);
    int32_t (*dtype)(void *tensor, int32_t *code);
    int32_t (*storage_size)(void *tensor, int64_t *bytes);
    int32_t (*device_index)(void *tensor, int32_t *index);
} get;

/* Offsets into PyTorch's structs, and the dispatch keys that a dense tensor may have.
 * recoup/_pytorch/dense.py finds them. Until it has, `is_dense` is false for every tensor. */
static Py_ssize_t handle_word, keys_word, storage_word, counter_word, version_half_word;
static unsigned long long ordinary_keys;

static uint64_t **handle_of(PyObject *tensor) { return (uint64_t **)tensor + handle_word; }

bool is_dense(PyObject *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!ordinary_keys || (type != TORCH(Tensor) && type != TORCH(Parameter))) return false;
    uint64_t keys = (*handle_of(tensor))[keys_word];
    return keys && !(keys & ~ordinary_keys);
}

bool dense_read_view(PyObject *tensor, dense_view *view) {
    void *handle = (void *)handle_of(tensor);
    int64_t count = 0;
    int64_t *size = NULL;
    int64_t *stride = NULL;
    *view = (dense_view){0};
    if (get.dim(handle, &count) || count > DENSE_MOST_DIMENSIONS || get.sizes(handle, &size) ||
        get.strides(handle, &stride) || get.storage_offset(handle, &view->offset) ||
        get.dtype(handle, &view->dtype))
        return false;
    view->dimensions = (int32_t)count;
    for (int64_t i = 0; i < count; i++) {
        view->size[i] = size[i];
        view->stride[i] = stride[i];
    }
    return true;
}

bool dense_read_storage(PyObject *tensor, int32_t *device_index, int64_t *bytes) {
    void *handle = (void *)handle_of(tensor);
    return !get.device_index(handle, device_index) && !get.storage_size(handle, bytes);
}

uint64_t dense_keys(PyObject *tensor) { return (*handle_of(tensor))[keys_word]; }

uint64_t dense_storage_id(PyObject *tensor) { return (*handle_of(tensor))[storage_word]; }

long long dense_version(PyObject *tensor) {
    const uint32_t *counter = ((const uint32_t **)*handle_of(tensor))[counter_word];
    return counter ? (long long)counter[version_half_word] : -1;
}

static PyObject *connect_dense(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&nnnnnK", parse_function, &get.dim, parse_function,
                          &get.sizes, parse_function, &get.strides, parse_function,
                          &get.storage_offset, parse_function, &get.dtype, parse_function,
                          &get.storage_size, parse_function, &get.device_index, &handle_word,
                          &keys_word, &storage_word, &counter_word, &version_half_word,
                          &ordinary_keys))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *report_is_dense(PyObject *module, PyObject *tensor) {
    (void)module;
    return PyBool_FromLong(is_dense(tensor));
}

int add_dense_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"connect_dense", connect_dense, METH_VARARGS,
         "Seven functions of libtorch, five places, and the ordinary dispatch keys."},
        {"is_dense", report_is_dense, METH_O, "Whether the tensor is read without Python."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
