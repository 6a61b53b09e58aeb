/* Protects what the caller might write to after the call. */
#ifndef RC_WATCH_H
#define RC_WATCH_H

#include "tape/tape.h"

/* An input from outside the block, up to this size, is copied instead of watched for writes. */
enum { RC_SMALL_STATE_BYTES = 1 << 20 };

/* Call this when the call has ended, after rc_tape_rewalk. Also starts the deferred offloads. */
recoup_status rc_tape_begin_watch(rc_tape *tape);

/* Frees the spare copies. A value that has been written to is replaced by its spare instead. */
recoup_status rc_tape_end_watch(rc_tape *tape);

#endif
