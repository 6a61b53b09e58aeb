/* Attention and large matmuls, the *heavy* operations, take most of a re-run's time, so a re-run
 * can be given their results from forward. Forward and the re-run number them in the same order. */
#ifndef RECOUP_REUSE_H
#define RECOUP_REUSE_H

#include "ext/tape/call.h"

/* Returns a heavy operation's number, RECOUP_NONE for any other, and less on an error. */
int32_t reuse_number(Call *call, const operator_info *info, PyObject *args);

/* For results that the plan holds: tells the Python Call their values, from `call->outputs`. */
int reuse_note(Call *call, int32_t number, PyObject *args, PyObject *result);

/* Runs an operation of a compiled block, and reports it if it is heavy. */
PyObject *reuse_in_compiled(Call *call, const operator_info *info, PyObject *args,
                            PyObject *kwargs);

/* Runs an operation of a re-run, unless its results were kept from forward. */
PyObject *reuse_in_rerun(Call *call, const operator_info *info, PyObject *args, PyObject *kwargs);

#endif
