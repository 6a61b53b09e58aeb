/* Times of operations and events. The CPU runs ahead of the GPU, so a call leaves marks (CUDA
 * events) on the device's clock, and they are read some time after its step. */
#ifndef RC_TIMING_H
#define RC_TIMING_H

#include "history/programs.h"
#include "store/clock.h"

typedef struct rc_interval {
    int32_t from, until; /* marks */
} rc_interval;

typedef RC_LIST(rc_interval) rc_intervals;

typedef struct rc_marks {
    rc_intervals ops, events;
} rc_marks;

typedef struct rc_timed_call {
    rc_program *program; /* a reference */
    uint64_t step_number;
    rc_marks marks;
} rc_timed_call;

typedef RC_LIST(rc_timed_call) rc_timed_calls;

void rc_marks_clear(rc_marks *marks);

/* Takes ownership of `marks`, unless the list cannot grow. */
void rc_timing_add(rc_timed_calls *calls, rc_program *program, uint64_t step_number,
                   rc_marks *marks);

/* Gives programs the times that the device has finished by now. Call it between steps. */
void rc_timing_read(rc_timed_calls *calls, rc_clock *clock, rc_programs *programs,
                    uint64_t step_number);

void rc_timing_clear(rc_timed_calls *calls);

#endif
