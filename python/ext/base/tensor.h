/* Reading tensors, and how they view their storages. */
#ifndef RECOUP_TENSOR_H
#define RECOUP_TENSOR_H

#include "ext/base/lock.h"

/* How a tensor views its storage. The PyObjects are owned references. */
typedef struct geometry {
    PyObject *size, *stride, *offset, *dtype;
    int32_t element_bytes;
    bool is_complex, conjugate, negative;
} geometry;

/* Functions that return int give -1, with an exception set, on an error. */

/* Raises RuntimeError for a tensor that is more than a view of bytes, such as a sparse one. */
int geometry_read(PyObject *tensor, geometry *view);
geometry geometry_share(const geometry *view);
void geometry_clear(geometry *view);
bool geometry_equal(const geometry *a, const geometry *b);

/* The extent of a dimension, counted from the last if negative; 1 if there is none. */
double geometry_extent(const geometry *view, Py_ssize_t dimension);
double geometry_elements(const geometry *view);
long long geometry_span_bytes(const geometry *view);
bool geometry_is_dense(const geometry *view);

/* Whether the target of a weak reference still exists. */
bool is_alive(PyObject *weak);

/* The bytes of the tensor's storage, or -1. */
long long storage_size(PyObject *tensor);

/* -1, with no exception, for a tensor that has no version. */
long long tensor_version(PyObject *tensor);

/* A tape keeps thousands of small containers that are part of no cycle. If the garbage collector
 * tracked them, they would trigger full collections. */
static inline void hide_from_collector(PyObject *container) { PyObject_GC_UnTrack(container); }

static inline bool is_tensor(PyObject *object) {
    return PyObject_TypeCheck(object, (PyTypeObject *)TORCH(Tensor));
}

/* Whether the tensor's data is simply its storage, unlike a subclass with its own dispatch. */
static inline int tensor_is_plain(PyObject *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (type == TORCH(Tensor) || type == TORCH(Parameter)) return 1;
    return take_truth(CALL(TORCH(is_plain), tensor));
}

static inline bool is_parameter(PyObject *object) {
    return (PyObject *)Py_TYPE(object) != TORCH(Tensor) &&
           PyObject_TypeCheck(object, (PyTypeObject *)TORCH(Parameter));
}

/* A tensor without history that shares the tensor's storage and version counter. */
PyObject *call_alias(PyObject *tensor);

/* Leaves the tensor with its version counter and no memory, where its kind allows. */
void empty_out(const Ledger *ledger, PyObject *tensor);

/* guard_enter enters the context manager `factory()`. guard_leave exits it, releases the reference,
 * and raises nothing. */
PyObject *guard_enter(PyObject *factory);
void guard_leave(PyObject *guard);

/* Another view of the tensor's storage, in the tensor's dtype. strided_view_for_replay is faster,
 * but its result may not share the version counter, so it is not for autograd. */
typedef PyObject *view_maker(PyObject *tensor, const geometry *view);
view_maker strided_view, strided_view_for_replay;

/* Consumes `tensor`, and sets the view's lazy conjugate and negative bits on it. */
PyObject *with_bits(PyObject *tensor, const geometry *view);

/* Appends the tensors of an operator's result to `list`, in order. */
int flatten_result(PyObject *result, PyObject *list);

#endif
