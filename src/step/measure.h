/* Stores memory peaks and timing marks with the operations and events that they belong to.
 *
 * The engine pauses the measurement when it is called, does its work, and resumes. What it
 * allocates meanwhile counts towards the step's peak, but is not charged to the user's code. */
#ifndef RC_MEASURE_H
#define RC_MEASURE_H

#include "step/state.h"

/* Returns the stretch that was running. */
rc_stretch rc_measure_pause(recoup_ledger *ledger);

/* Does nothing for a call that is not measured. */
void rc_measure_resume(rc_stretch stretch);

/* Notes which values of finished calls the user's code no longer refers to. */
void rc_measure_poll(recoup_ledger *ledger);

/* Counts the memory that the tensor library spends on recording one operation or ticket. */
void rc_measure_add_record(recoup_tape *call);

/* A call has ended. What it saved shows the meter how high an unseen peak may plausibly be. */
void rc_measure_note_saved(const recoup_tape *call);

/* Before and after an operation is added to the graph, and when it has run. */
void rc_measure_before_op(recoup_tape *call);
void rc_measure_begin_op(recoup_tape *call);
void rc_measure_end_op(recoup_tape *call);

/* Adds an event to a measured call's graph, and returns whether it did. */
bool rc_measure_add_event(recoup_tape *call, recoup_id ticket, recoup_event_kind kind);
/* The user's code resumes after that event, at `level_bytes`. The event ends when the engine is
 * next called. */
void rc_measure_begin_event(recoup_tape *call, int64_t level_bytes);
void rc_measure_end_event(recoup_tape *call);

#endif
