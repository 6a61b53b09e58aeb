/* Reads an ordinary dense tensor through PyTorch's stable C functions. The tensor's Python
 * attributes take ten times as long, and a tape reads six tensors for each operation. */
#ifndef RECOUP_DENSE_H
#define RECOUP_DENSE_H

#include "ext/base/binding.h"

enum { DENSE_MOST_DIMENSIONS = 6 };

/* A tensor's dtype, offset, sizes and strides. Two of these can be compared with memcmp. */
typedef struct dense_view {
    int32_t dtype, dimensions;
    int64_t offset;
    int64_t size[DENSE_MOST_DIMENSIONS], stride[DENSE_MOST_DIMENSIONS];
} dense_view;

/* Whether `tensor` is a strided Tensor or Parameter with memory, and with no conjugate or negative
 * bit. Pass only such a tensor to the functions below, since PyTorch prints an error for others. */
bool is_dense(PyObject *tensor);

/* These return false if the caller has to read the Python attributes instead. */
bool dense_read_view(PyObject *tensor, dense_view *view);
bool dense_read_storage(PyObject *tensor, int32_t *device_index, int64_t *bytes);

/* The bits of the tensor's DispatchKeySet. */
uint64_t dense_keys(PyObject *tensor);

/* Never 0, and equal for tensors that share a storage. A freed storage's id may be used again. */
uint64_t dense_storage_id(PyObject *tensor);

/* -1 for a tensor that has no version. */
long long dense_version(PyObject *tensor);

int add_dense_functions(PyObject *module);

#endif
