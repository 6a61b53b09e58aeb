/* What the files of step/ share: ending a step, moving between its calls, and retiring them. */
#ifndef RC_STEP_H
#define RC_STEP_H

#include "step/state.h"

/* Ends the step without learning from it. Calls that still have tickets live on (lingering.h). */
void rc_step_abandon(recoup_ledger *ledger);

/* Stops watching the latest call's arguments and results for the caller's writes (tape/watch.c). */
recoup_status rc_step_end_watch(recoup_ledger *ledger);

/* Backward has moved on to `call`. */
recoup_status rc_step_turn_to(recoup_tape *call);

/* Backward turns to `next`, a call from outside the step, or NULL. What was restored for the
 * previous call from outside the step is freed. */
void rc_step_revisit(recoup_ledger *ledger, recoup_tape *next);

typedef struct rc_tries {
    bool is_last;
    int32_t count;
} rc_tries;

/* If `status` means that the device ran out of memory, sheds and returns true: try again. */
bool rc_step_recovers(recoup_ledger *ledger, recoup_status status, rc_tries *tries);

/* Retires the call if it has ended and has no tickets. That frees it, unless it is in the step. */
void rc_step_retire_if_done(recoup_tape *call);

#endif
