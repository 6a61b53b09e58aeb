/* Operations that run on a GPU outside any tape, from a step's start to the end of backward.
 *
 * A loss may take more memory than it ever did. So each watched ledger hears of memory before each
 * operation, and an operation that runs out is run again after shedding. The CPU's allocator
 * announces each allocation, and needs none of this. */
#ifndef RECOUP_OUTSIDE_H
#define RECOUP_OUTSIDE_H

#include "ext/base/lock.h"
#include "ext/base/operator.h"

bool outside_is_watched(void);

/* `drawing(operator, args, kwargs)` gives what can rewind an operator's generator, or None.
 * Both return -1, with an exception set, on an error. */
int outside_watch(Ledger *ledger, PyObject *drawing);
int outside_stop_watching(Ledger *ledger);

/* After a watched step, an operation that runs out of memory is run again for as long as
 * `function(args, kwargs)` says that it has freed some. NULL ends that. */
void outside_watch_between_steps(PyObject *function);

/* After an operation on these arguments has failed: whether that was for lack of memory, and some
 * has been freed. If so, the exception is cleared. In both functions `kwargs` may be NULL. */
bool outside_frees_memory(PyObject *args, PyObject *kwargs);

/* Makes room for an operation. Returns what can rewind its generator, or None; NULL on an error. */
PyObject *outside_prepare(const operator_info *info, PyObject *args, PyObject *kwargs);

#endif
