/* Choices for a call while the step has no plan: what is not yet measured runs lean. */
#ifndef RC_LEAN_H
#define RC_LEAN_H

#include "step/state.h"

/* Gives the call the lean guide found for the latest call with the same key, if there is any. */
recoup_status rc_lean_entry(recoup_tape *call);

/* Lowers the peak of a call that has just ended, and finds a guide for later calls like it. */
recoup_status rc_lean_exit(recoup_tape *call);

/* How many calls are left in this forward of the model, counting `call`. */
int64_t rc_remaining_calls(const recoup_tape *call);

/* Makes the call a re-run if `wish`. For a block that communicates, the ranks decide that once. */
recoup_status rc_decide_rerun(recoup_tape *call, bool wish);

/* Marks the values whose fate is RECOUP_RECOMPUTE_EACH, so that they are recomputed for each
 * use. */
void rc_take_trim(rc_tape *tape, const uint8_t *fates);

/* The tape's fates once its late offloads have started. The caller frees them. */
uint8_t *rc_intended_fates(const rc_tape *tape);

#endif
