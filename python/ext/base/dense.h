/* Reads an ordinary dense tensor through PyTorch's stable C functions. Its Python attributes take
 * ten times as long, and a tape reads six tensors for each operation. */
#ifndef RECOUP_DENSE_H
#define RECOUP_DENSE_H

#include "ext/base/binding.h"

enum { DENSE_MOST_DIMENSIONS = 6 };

/* Equal bytes mean equal geometries. */
typedef struct dense_view {
    int32_t dtype, dimensions;
    int64_t offset;
    int64_t size[DENSE_MOST_DIMENSIONS], stride[DENSE_MOST_DIMENSIONS];
} dense_view;

/* Whether it is a strided Tensor or Parameter with memory and no lazy bits. Only such a tensor may
 * be passed to the functions below, since PyTorch prints their errors. */
bool is_dense(PyObject *tensor);

/* These return false if Python has to be asked after all. */
bool dense_read_view(PyObject *tensor, dense_view *view);
bool dense_read_storage(PyObject *tensor, int32_t *device_index, int64_t *bytes);

/* The bits of its DispatchKeySet. */
uint64_t dense_keys(PyObject *tensor);

/* Never 0, and equal for tensors that share a storage. A freed storage's id may be used again. */
uint64_t dense_storage_id(PyObject *tensor);

/* -1 for a tensor that has no version. */
long long dense_version(PyObject *tensor);

int add_dense_functions(PyObject *module);

#endif
