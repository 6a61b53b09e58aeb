/* Keeps a step within its budget, whatever the plan says. Each time the tensor library calls the
 * engine, the guard makes room for all that the user's code may allocate until the next such call.
 * Before calling these functions, pause the measurement (measure.h) and read the meter. */
#ifndef RC_GUARD_H
#define RC_GUARD_H

#include "step/state.h"

/* The client has joined the step. */
void rc_guard_add_client(const recoup_client *client);

/* A call has been given its arguments, and is about to compute. */
void rc_guard_forward(recoup_tape *call);

/* Call these when a block has returned, and when the whole model has returned. */
void rc_guard_after_call(recoup_tape *call);
void rc_guard_after_model(recoup_tape *last_call);

/* Call these just before and just after a call's backward. */
void rc_guard_backward(recoup_tape *call);
void rc_guard_after_backward(recoup_tape *call);

/* Ends a *gap*, where the user's code runs between blocks. Notes how far memory rose there. */
void rc_guard_end_gap(recoup_ledger *ledger);

/* Tells the tensor library the memory use above which it should call recoup_step_make_room. */
void rc_guard_set_alarm(recoup_ledger *ledger);

#endif
