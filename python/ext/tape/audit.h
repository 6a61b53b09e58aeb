/* Decides whether a replay of an operation can be trusted, and takes checksums to verify replays.
 * On an error these functions return -1 or NULL, with an exception set. */
#ifndef RECOUP_AUDIT_H
#define RECOUP_AUDIT_H

#include "ext/tape/dispatched.h"

/* Call this before the operation runs. The first time that a block reaches this operation, a trial
 * replay is made to compare with. Later calls reuse the verdict, in `p->opaque`. */
int audit_before(dispatched *p);

/* After the operation: sets `p->must_match`, and returns whether a replay's results may vary. */
int audit_after(dispatched *p);

/* Returns a list with each output's checksum, or None if not needed. Stores the trial's verdict. */
PyObject *audit_outputs(dispatched *p);

/* Whether parts of the output may never be written, so that its checksum means nothing. */
bool audit_is_incomplete(const dispatched *p, const operand *output, bool is_blank);

#endif
