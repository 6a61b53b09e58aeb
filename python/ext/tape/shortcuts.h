/* C versions of helpers that a step calls thousands of times. In a CPU-bound step, each microsecond
 * here adds to the step's time. They handle only a plain dense tensor with no dispatch mode active.
 * Otherwise they return NULL with no exception, and the caller uses the Python version. */
#ifndef RECOUP_SHORTCUTS_H
#define RECOUP_SHORTCUTS_H

#include "ext/base/tensor.h"

/* As `storages.reinterpret`. */
PyObject *shortcut_reinterpret(PyObject *tensor, const geometry *view);

/* These bytes of a GPU tensor's storage, as the rows of words that `checksums.column_sums` sums. */
PyObject *shortcut_rows(PyObject *tensor, long long from, long long until);

int add_shortcut_functions(PyObject *module);

#endif
