/* Calls whose tickets outlive their step: those of a retained graph, or of a generator whose
 * backward comes after its critic's. No plan covers them, but they shed when memory runs out. */
#ifndef RC_LINGERING_H
#define RC_LINGERING_H

#include "step/state.h"

void rc_lingering_add(recoup_tape *call);

/* Does nothing for a call that was never added. */
void rc_lingering_remove(recoup_tape *call);

/* Frees a share of what lingering calls hold, and returns whether anything was freed. */
bool rc_lingering_shed(recoup_ledger *ledger);

#endif
