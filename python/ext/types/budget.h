/* The Python binding of src/budget/. */
#ifndef RECOUP_EXT_BUDGET_H
#define RECOUP_EXT_BUDGET_H

#include "ext/base/binding.h"

/* Converters for "O&": from (kind, bytes), and from an object with a recoup_start's fields. */
int parse_budget(PyObject *pair, void *budget);
int parse_start(PyObject *object, void *start);

int add_budget_types(PyObject *module);

#endif
