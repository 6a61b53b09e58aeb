/* Finds out whether the CPU or the GPU limits a step's speed, by timing whole steps. */
#ifndef RC_PACE_H
#define RC_PACE_H

#include "step/state.h"

/* Before a step: reads the times of an earlier step, if the GPU has finished that step. */
void rc_pace_learn(recoup_ledger *ledger);

/* Call these around CPU work that launches no kernel, at each end of a call's forward. */
void rc_pace_begin_pause(const recoup_tape *call);
void rc_pace_end_pause(const recoup_tape *call);

void rc_pace_end_step(recoup_ledger *ledger);

#endif
