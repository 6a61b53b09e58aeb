#include "history/timing.h"

/* A device that lags this far behind has failed. */
enum { MOST_STEPS_BEHIND = 8 };

void rc_marks_clear(rc_marks *marks) {
    RC_CLEAR(marks->ops);
    RC_CLEAR(marks->events);
}

void rc_timing_add(rc_timed_calls *calls, rc_program *program, uint64_t step_number,
                   rc_marks *marks) {
    if (!RC_PUSH(*calls, (rc_timed_call){program, step_number, *marks})) return;
    rc_program_retain(program);
    *marks = (rc_marks){0};
}

static void forget(rc_timed_call *call) {
    rc_program_release(call->program);
    rc_marks_clear(&call->marks);
}

/* The shortest of several times is the least disturbed by warm-up and by other processes. */
static void take_time(rc_clock *clock, rc_interval interval, bool is_first, double *seconds) {
    double measured = 0;
    if (rc_clock_between(clock, interval.from, interval.until, &measured) && measured >= 0)
        *seconds = is_first ? measured : RC_MIN(*seconds, measured);
}

static void take_times(const rc_timed_call *call, rc_clock *clock, rc_programs *programs) {
    rc_program *program = call->program;
    const rc_marks *marks = &call->marks;
    bool is_first = program->timed_steps == 0;
    if (program->timed_in != call->step_number || is_first) {
        if (program->timed_steps >= RC_MEASUREMENTS) return;
        program->timed_in = call->step_number;
        program->timed_steps++;
    }
    for (size_t i = 0; i < marks->ops.count; i++)
        take_time(clock, marks->ops.at[i], is_first, &program->graph.ops[i].seconds);
    for (size_t i = 0; i < marks->events.count; i++)
        take_time(clock, marks->events.at[i], is_first, &program->graph.events[i].seconds);
    rc_programs_note_change(programs, program);
}

/* Checks the start of the last event, because its end may never have been marked. */
static bool is_finished(const rc_marks *marks, rc_clock *clock) {
    double seconds = 0;
    for (size_t i = marks->events.count; i-- > 0;) {
        int32_t mark = marks->events.at[i].from;
        if (mark != RC_NO_MARK) return rc_clock_between(clock, mark, mark, &seconds);
    }
    return true;
}

void rc_timing_read(rc_timed_calls *calls, rc_clock *clock, rc_programs *programs,
                    uint64_t step_number) {
    size_t remaining = 0;
    for (size_t i = 0; i < calls->count; i++) {
        rc_timed_call *call = &calls->at[i];
        if (!is_finished(&call->marks, clock) &&
            step_number < call->step_number + MOST_STEPS_BEHIND) {
            calls->at[remaining++] = *call;
            continue;
        }
        take_times(call, clock, programs);
        forget(call);
    }
    calls->count = remaining;
    if (!remaining) rc_clock_reset(clock);
}

void rc_timing_clear(rc_timed_calls *calls) {
    for (size_t i = 0; i < calls->count; i++) forget(&calls->at[i]);
    RC_CLEAR(*calls);
}
