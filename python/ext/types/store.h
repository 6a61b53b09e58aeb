/* What the Python bindings of tiers, homes and windows share. */
#ifndef RECOUP_TYPES_STORE_H
#define RECOUP_TYPES_STORE_H

#include "ext/base/lock.h"
#include "recoup/weights.h"

typedef struct Tier {
    PyObject_HEAD Ledger *ledger; /* whose lock guards it */
    recoup_tier *tier;
} Tier;

typedef struct Home {
    PyObject_HEAD recoup_home *home;
} Home;

extern PyTypeObject *home_type;

/* A converter for "O&". */
int parse_address(PyObject *number, void *address);

/* If `make` is NULL, Python cannot instantiate the type. */
int add_simple_type(PyObject *module, const char *name, size_t bytes, newfunc make,
                    destructor destroy, PyMethodDef *methods, PyTypeObject **type);

int add_tier_type(PyObject *module);
int add_home_types(PyObject *module);
int add_weight_plan_functions(PyObject *module);

#endif
