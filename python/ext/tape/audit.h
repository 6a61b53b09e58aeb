/* Decides whether a replay of an operation can be trusted, and takes the checksums to check it by.
 * On an error these return -1 or NULL, with an exception set. */
#ifndef RECOUP_AUDIT_H
#define RECOUP_AUDIT_H

#include "ext/tape/dispatched.h"

/* Before the operation runs. The first time that a call comes to this place, the operation is
 * replayed on trial. Later calls get that verdict, in `p->opaque`. */
int audit_before(dispatched *p);

/* After it has run: sets `p->must_match`, and returns whether its results may vary in a replay. */
int audit_after(dispatched *p);

/* A list with a checksum for each output, or None if none is wanted. Files the trial's verdict. */
PyObject *audit_outputs(dispatched *p);

/* Whether parts of the output may never be written, so that its checksum means nothing. */
bool audit_is_incomplete(const dispatched *p, const operand *output, bool is_blank);

#endif
