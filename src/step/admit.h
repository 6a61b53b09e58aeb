/* Refuses a budget that cannot be met, and notices when a step has exceeded its budget. */
#ifndef RC_ADMIT_H
#define RC_ADMIT_H

#include "step/state.h"

/* Fails with RECOUP_OVER_BUDGET if the client's budget has never been met, and cannot be. */
recoup_status rc_admit(recoup_client *client, const recoup_start *start);

/* After a step: queues a warning for the user if the step exceeded the budget. */
void rc_review_peak(recoup_client *client);

#endif
