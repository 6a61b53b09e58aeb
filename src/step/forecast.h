/* Guesses what the rest of the step will do, from the steps seen before, and plans for that. */
#ifndef RC_FORECAST_H
#define RC_FORECAST_H

#include "step/state.h"

/* Gives a call that is about to join the step its guide, if anything is known of it. */
recoup_status rc_forecast_entry(recoup_tape *call);

/* Compares a call that has just ended with the forecast, plans again if they differ, and decides
 * whether the call will be re-run. */
recoup_status rc_forecast_exit(recoup_tape *call);

void rc_forecast_clear(rc_forecast *forecast);

static inline int64_t rc_correction_bytes(const rc_forecast *forecast) {
    return forecast->trace ? forecast->trace->correction_bytes : 0;
}

#endif
