/* Runs what may run out of device memory, and runs it again for as long as the tapes can shed. */
#ifndef RECOUP_RETRY_H
#define RECOUP_RETRY_H

#include "ext/tape/call.h"

/* All references are borrowed. */
typedef struct attempt {
    Ledger *ledger; /* NULL outside the blocks: then any watched ledger sheds, or weights leave */
    PyObject *function;
    PyObject *args, *kwargs; /* either may be NULL */
    PyObject *rewinder;      /* its `rewind()` undoes a failed try's random draws; may be NULL */
} attempt;

/* An operator that may have written to an argument before it failed is never run twice. Instead,
 * the allocations inside it are retried one by one. */
PyObject *retry_operator(const operator_info *info, const attempt *work);

/* Whether this thread is inside such an operator, whose own operations no tape may see. */
bool retry_is_inside_operator(void);

/* For the binding's own work in a call. Consumes `method` and `args`, which may be NULL after an
 * error. */
PyObject *retry_method(Call *call, PyObject *method, PyObject *args);

#endif
