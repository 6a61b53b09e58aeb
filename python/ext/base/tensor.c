#include "ext/base/tensor.h"

#include <string.h>

#include "base/hash.h"
#include "ext/base/dense.h"
#include "ext/base/keys.h"

enum { DTYPE_SLOTS = 61, GEOMETRY_SLOTS = 1024 };

static int read_dtype(geometry *view) {
    /* A dtype lives as long as the process. */
    static struct {
        const PyObject *dtype;
        int element_bytes, is_complex;
    } known[DTYPE_SLOTS];
    size_t slot = (uintptr_t)view->dtype % DTYPE_SLOTS;
    if (known[slot].dtype != view->dtype) {
        PyObject *traits = CALL(TORCH(dtype_traits), view->dtype);
        int parsed = traits && PyArg_ParseTuple(traits, "ip", &known[slot].element_bytes,
                                                &known[slot].is_complex);
        Py_XDECREF(traits);
        if (!parsed) return -1;
        known[slot].dtype = view->dtype;
    }
    view->element_bytes = known[slot].element_bytes;
    view->is_complex = known[slot].is_complex;
    return 0;
}

static int read_attributes(PyObject *tensor, geometry *view) {
    PyObject *shape = PyObject_GetAttr(tensor, NAME(shape));
    /* From PyTorch 2.16, `restride` takes no subclass of tuple. */
    *view = (geometry){.size = shape ? PySequence_Tuple(shape) : NULL};
    Py_XDECREF(shape);
    if (view->size) view->stride = METHOD0(tensor, stride);
    if (view->stride) view->offset = METHOD0(tensor, storage_offset);
    if (view->offset) view->dtype = PyObject_GetAttr(tensor, NAME(dtype));
    int conjugate = view->dtype ? read_dtype(view) : -1;
    if (conjugate == 0 && view->is_complex) conjugate = take_truth(METHOD0(tensor, is_conj));
    int negative = conjugate >= 0 ? take_truth(METHOD0(tensor, is_neg)) : -1;
    view->conjugate = conjugate > 0;
    view->negative = negative > 0;
    if (negative < 0) {
        geometry_clear(view);
        return -1;
    }
    hide_from_collector(view->size);
    hide_from_collector(view->stride);
    return 0;
}

static size_t slot_of(const dense_view *view) {
    uint64_t hash = rc_mix(view->dtype, view->offset);
    for (int32_t i = 0; i < view->dimensions; i++)
        hash = rc_mix(rc_mix(hash, view->size[i]), view->stride[i]);
    return hash % GEOMETRY_SLOTS;
}

int geometry_read(PyObject *tensor, geometry *view) {
    /* A model has few geometries, so their Python objects are made once. Guarded by the GIL. */
    static struct {
        dense_view key;
        geometry view;
    } known[GEOMETRY_SLOTS];
    dense_view key;
    if (!is_dense(tensor) || !dense_read_view(tensor, &key)) return read_attributes(tensor, view);
    size_t slot = slot_of(&key);
    if (known[slot].view.dtype && memcmp(&known[slot].key, &key, sizeof key) == 0) {
        *view = geometry_share(&known[slot].view);
        return 0;
    }
    if (read_attributes(tensor, view) < 0) return -1;
    geometry_clear(&known[slot].view);
    known[slot].key = key;
    known[slot].view = geometry_share(view);
    return 0;
}

geometry geometry_share(const geometry *view) {
    Py_XINCREF(view->size);
    Py_XINCREF(view->stride);
    Py_XINCREF(view->offset);
    Py_XINCREF(view->dtype);
    return *view;
}

void geometry_clear(geometry *view) {
    Py_CLEAR(view->size);
    Py_CLEAR(view->stride);
    Py_CLEAR(view->offset);
    Py_CLEAR(view->dtype);
}

static bool is_equal(PyObject *a, PyObject *b) {
    return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

bool geometry_equal(const geometry *a, const geometry *b) {
    return a->dtype == b->dtype && a->dtype && a->conjugate == b->conjugate &&
           a->negative == b->negative && is_equal(a->size, b->size) &&
           is_equal(a->stride, b->stride) && is_equal(a->offset, b->offset);
}

double geometry_extent(const geometry *view, Py_ssize_t dimension) {
    Py_ssize_t count = PyTuple_Size(view->size);
    if (dimension < 0) dimension += count;
    if (dimension < 0 || dimension >= count) return 1;
    PyObject *extent = PyTuple_GetItem(view->size, dimension);
    return PyLong_CheckExact(extent) ? PyLong_AsDouble(extent) : 1;
}

double geometry_elements(const geometry *view) {
    double elements = 1;
    for (Py_ssize_t i = PyTuple_Size(view->size); i-- > 0;) elements *= geometry_extent(view, i);
    return elements;
}

static long long integer_at(PyObject *tuple, Py_ssize_t place) {
    PyObject *item = PyTuple_GetItem(tuple, place);
    return PyLong_CheckExact(item) ? PyLong_AsLongLong(item) : 0;
}

long long geometry_span_bytes(const geometry *view) {
    long long span = 1;
    for (Py_ssize_t i = PyTuple_Size(view->size); i-- > 0;) {
        long long extent = integer_at(view->size, i);
        if (!extent) return 0;
        span += (extent - 1) * integer_at(view->stride, i);
    }
    return span * view->element_bytes;
}

bool geometry_is_dense(const geometry *view) {
    return geometry_span_bytes(view) == (long long)geometry_elements(view) * view->element_bytes;
}

bool is_alive(PyObject *weak) {
    PyObject *object = PyObject_CallNoArgs(weak);
    Py_XDECREF(object);
    return object != Py_None;
}

long long storage_size(PyObject *tensor) {
    int32_t index = 0;
    int64_t size = 0;
    if (is_dense(tensor) && dense_read_storage(tensor, &index, &size)) return size;
    PyObject *storage = METHOD0(tensor, untyped_storage);
    long long bytes = storage ? take_integer(METHOD0(storage, nbytes)) : -1;
    Py_XDECREF(storage);
    return bytes;
}

long long tensor_version(PyObject *tensor) {
    if (is_dense(tensor)) return dense_version(tensor);
    long long version = take_integer(PyObject_GetAttr(tensor, TORCH(version_name)));
    if (version < 0) PyErr_Clear();
    return version;
}

PyObject *call_alias(PyObject *tensor) {
    bool was_excluded = keys_exclude_views(false); /* an operation under way excludes the key */
    PyObject *alias = CALL(TORCH(make_alias), TORCH(Tensor), tensor);
    keys_exclude_views(was_excluded);
    return alias;
}

PyObject *guard_enter(PyObject *factory) {
    PyObject *guard = PyObject_CallNoArgs(factory);
    if (guard && take_nothing(METHOD0(guard, __enter__)) < 0) Py_CLEAR(guard);
    return guard;
}

void guard_leave(PyObject *guard) {
    pending_error pending = error_set_aside();
    (void)take_nothing(METHOD(guard, __exit__, Py_None, Py_None, Py_None));
    Py_DECREF(guard);
    error_take_back(pending);
}

void empty_out(const Ledger *ledger, PyObject *tensor) {
    pending_error pending = error_set_aside();
    /* Setting `.data` checks that the two tensors are compatible, and a dispatch mode would see
     * that check. */
    bool has_mode = take_truth(PyObject_CallNoArgs(TORCH(mode_count))) != 0;
    PyObject *guard = has_mode ? guard_enter(TORCH(no_dispatch)) : NULL;
    if (guard || !has_mode) (void)PyObject_SetAttr(tensor, NAME(data), ledger->nothing);
    if (guard) guard_leave(guard);
    error_take_back(pending);
}

PyObject *strided_view(PyObject *tensor, const geometry *view) {
    return METHOD(tensor, as_strided, view->size, view->stride, view->offset);
}

PyObject *strided_view_for_replay(PyObject *tensor, const geometry *view) {
    dense_view own;
    int32_t index = 0;
    int64_t bytes = 0;
    long long offset = PyLong_CheckExact(view->offset) ? PyLong_AsLongLong(view->offset) : -1;
    /* Only `as_strided` raises an error for a storage that has been shrunk. */
    if (offset < 0 || !is_dense(tensor) || !dense_read_view(tensor, &own) ||
        !dense_read_storage(tensor, &index, &bytes) ||
        offset * view->element_bytes + geometry_span_bytes(view) > bytes)
        return strided_view(tensor, view);
    PyObject *shift = PyLong_FromLongLong(offset - own.offset);
    PyObject *result =
        shift ? CALL(TORCH(restride), tensor, view->size, view->stride, shift) : NULL;
    Py_XDECREF(shift);
    return result;
}

PyObject *with_bits(PyObject *tensor, const geometry *view) {
    if (!tensor || !(view->conjugate || view->negative)) return tensor;
    PyObject *lazy = CALL(TORCH(with_bits), tensor, view->conjugate ? Py_True : Py_False,
                          view->negative ? Py_True : Py_False);
    Py_DECREF(tensor);
    return lazy;
}

int flatten_result(PyObject *result, PyObject *list) {
    if (is_tensor(result)) return PyList_Append(list, result);
    if (!PyTuple_Check(result) && !PyList_Check(result)) return 0;
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i < PySequence_Size(result); i++) {
        PyObject *item = PySequence_GetItem(result, i);
        status = item ? flatten_result(item, list) : -1;
        Py_XDECREF(item);
    }
    return status;
}
