/* How much memory a call will add while it runs, from the programs that are known. */
#ifndef RC_NEED_H
#define RC_NEED_H

#include "step/state.h"

/* Stands for an unknown need: more than any device has. */
#define RC_UNKNOWN_BYTES (INT64_MAX / 8)

/* In forward, for a call that has been given its arguments. */
typedef struct rc_forward_need {
    int64_t bytes;       /* if it holds what its guide says, or else all that it saves */
    int64_t lean_bytes;  /* if it holds only opaque values */
    int64_t worst_bytes; /* `lean_bytes`, if that grows with the square of a new size */
} rc_forward_need;

rc_forward_need rc_need_in_forward(const recoup_tape *call);

/* In backward, beyond what the call keeps now. */
int64_t rc_need_in_backward(recoup_tape *call);

/* Has the call recompute values for each use, until it needs at most `room_bytes` in backward. */
void rc_need_trim_to(recoup_tape *call, int64_t room_bytes);

/* The latest call of the step that has ended, and has the same client and key as `call`; or
 * NULL. */
const recoup_tape *rc_latest_like(const recoup_tape *call);

#endif
