/* Operations that run on a GPU outside any tape, from a step's start to the end of backward.
 *
 * A loss may take more memory than in any earlier step. So each watched ledger may make room before
 * each operation, and an operation that runs out of memory is run again after shedding. The CPU's
 * allocator announces each allocation, and needs none of this. */
#ifndef RECOUP_OUTSIDE_H
#define RECOUP_OUTSIDE_H

#include "ext/base/lock.h"
#include "ext/base/operator.h"

bool outside_is_watched(void);

/* `drawing(operator, args, kwargs)` returns an object that can rewind the operator's random
 * generator, or None. Both functions return -1, with an exception set, on an error. */
int outside_watch(Ledger *ledger, PyObject *drawing);
int outside_stop_watching(Ledger *ledger);

/* After a watched step, an operation that runs out of memory is run again for as long as
 * `function(args, kwargs)` says that it has freed some. NULL ends that. */
void outside_watch_between_steps(PyObject *function);

/* From now on `function(operator, args, kwargs)` is called in place of each operation, on any
 * device and also between steps. NULL ends that. Returns -1 on an error. */
int outside_set_handler(PyObject *function, PyObject *drawing);
PyObject *outside_handler(void);

/* If the current exception is OutOfMemoryError, these try to free memory, and on success clear the
 * exception and return true. outside_sheds asks the watched ledgers, and outside_gives_way the
 * function of outside_watch_between_steps. `args` is NULL inside a block; `kwargs` may be NULL. */
bool outside_sheds(void);
bool outside_gives_way(PyObject *args, PyObject *kwargs);

/* Makes room for an operation. Returns the result of `drawing`, or None; NULL on an error. */
PyObject *outside_prepare(const operator_info *info, PyObject *args, PyObject *kwargs);

#endif
