/* Runs graph/walk.c, which says how to bring a value back, with the host's callbacks. */
#ifndef RC_REPLAY_H
#define RC_REPLAY_H

#include "tape/tape.h"

/* Starts the walk over from where the values are now, and frees those that nothing needs. No
 * ticket may have been used yet. */
recoup_status rc_tape_rewalk(rc_tape *tape);

/* Restores a value while the call is still running, as when the block differentiates something
 * itself. What comes back stays until the call ends. */
recoup_status rc_tape_restore_early(rc_tape *tape, recoup_id value);

/* Ends a backward pass that retains the graph. Frees the values that the pass brought back, and
 * leaves the tape ready for another pass. */
void rc_tape_evict(rc_tape *tape);

#endif
