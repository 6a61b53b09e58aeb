/* The course of a step, as its calls see it. */
#ifndef RC_STEP_H
#define RC_STEP_H

#include "step/state.h"

/* Ends the step without learning from it. Its calls live on by themselves. */
void rc_step_abandon(recoup_ledger *ledger);

/* The program has gone on from its latest call, and has had its chance to write. */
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

/* If `status` is a failure for lack of device memory: sheds, and says to try the same again. */
bool rc_step_recovers(recoup_ledger *ledger, recoup_status status, rc_tries *tries);

/* Once the call has ended and its tickets are gone. That frees it, unless it is in the step. */
void rc_step_retire_if_done(recoup_tape *call);

#endif
