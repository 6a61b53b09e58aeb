/* Carries out a plan's transfers. */
#ifndef RC_SCHEDULE_H
#define RC_SCHEDULE_H

#include "step/state.h"

/* Adds to the call's guide where the step's plan sends each value, and when the copy must be
 * over. */
recoup_status rc_schedule_routes(recoup_tape *call);

/* Waits for the outgoing transfers that are due to end, and starts the prefetches that are due. */
void rc_schedule_advance(recoup_ledger *ledger, rc_moment now);

#endif
