/* Hands what a step has measured to the ledger's history. */
#ifndef RC_LEARN_H
#define RC_LEARN_H

#include "step/state.h"

/* Finds or creates the program of a measured call that has just ended. */
recoup_status rc_learn_forward(recoup_tape *call);

/* After backward: adds the step as a trace, or updates the trace that it followed. */
recoup_status rc_learn_step(recoup_ledger *ledger);

/* Reads the timing events that the device has passed by now. Does nothing during a step. */
void rc_learn_times(recoup_ledger *ledger);

#endif
