/* The Python face of src/budget/. */
#ifndef RECOUP_EXT_BUDGET_H
#define RECOUP_EXT_BUDGET_H

#include "ext/base/binding.h"

/* A converter for "O&", from an object with the fields of a recoup_start. */
int parse_start(PyObject *object, void *start);

int add_budget_types(PyObject *module);

#endif
