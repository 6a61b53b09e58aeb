/* A step is first timed under a plan that counts only the GPU's time. Each call begins and ends
 * with a *pause*: CPU work that launches no kernel. If time passes on the GPU during a pause, the
 * GPU had nothing left to do, and a tape may cost more than its replays save. The step is then
 * planned again with the tape's cost, and timed again. The faster of the two plans stays.
 *
 * A step that is being measured is timed too. If it keeps the GPU waiting, so would any smaller
 * step, and smaller steps borrow its plan. */
#include "step/pace.h"

/* A busy GPU takes less than this from one event to the next. */
#define LEAST_IDLE_SECONDS 1e-5

/* No CPU takes this long to launch an operation. A GPU that idles in so slow a step is waiting for
 * something else. */
#define MOST_HOST_SECONDS 1e-3

/* The plan that counts the tape's cost gets this many steps to prove faster. Its first step also
 * checks its re-runs, and any step may be disturbed. */
enum { MOST_TRIED_STEPS = 3 };

static bool is_settled(const rc_step_state *step) {
    return step->forecast.trace && !step->is_guarded && !step->is_measuring && !step->is_spoiled;
}

static bool is_timed(const recoup_ledger *ledger) {
    return ledger->laps.step_number == ledger->step.number;
}

static int32_t mark(const recoup_ledger *ledger) {
    return rc_clock_mark(ledger->laps.clock, rc_device_stream(&ledger->device));
}

static void begin_timing(recoup_ledger *ledger) {
    rc_laps *laps = &ledger->laps;
    int ordinal = ledger->device.traits.ordinal;
    if (laps->end != RC_NO_MARK || ordinal == RECOUP_CPU || !ledger->device.clock ||
        (!laps->clock && rc_clock_new(ordinal, &laps->clock) != RECOUP_OK))
        return;
    rc_clock_reset(laps->clock);
    laps->step_number = ledger->step.number;
    laps->pauses.count = 0;
}

void rc_pace_begin_pause(const recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    if (is_settled(&ledger->step) && ledger->step.forecast.trace->pace.is_known) return;
    if (!is_timed(ledger) && rc_block_of(call)->can_checkpoint) begin_timing(ledger);
    if (is_timed(ledger))
        (void)RC_PUSH(ledger->laps.pauses, (rc_interval){mark(ledger), RC_NO_MARK});
}

void rc_pace_end_pause(const recoup_tape *call) {
    rc_intervals *pauses = &call->ledger->laps.pauses;
    if (is_timed(call->ledger) && pauses->count &&
        pauses->at[pauses->count - 1].until == RC_NO_MARK)
        pauses->at[pauses->count - 1].until = mark(call->ledger);
}

void rc_pace_end_step(recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    rc_laps *laps = &ledger->laps;
    if (!is_timed(ledger) || !laps->pauses.count) return;
    laps->op_count = 0;
    for (size_t i = 0; i < step->calls.count; i++)
        if (step->calls.at[i]->info.program)
            laps->op_count += step->calls.at[i]->info.program->graph.op_count;
    laps->is_settled = is_settled(step);
    const rc_forecast *forecast = &step->forecast;
    laps->has_recomputed =
        step->is_borrowing && forecast->plan && !forecast->plan->keeps_everything;
    if ((laps->is_settled || laps->has_recomputed) && forecast->trace)
        forecast->trace->pace.timed_in = step->number;
    laps->end = mark(ledger);
}

static bool is_host_bound(const rc_laps *laps, double step_seconds) {
    size_t idle_count = 0;
    for (size_t i = 0; i < laps->pauses.count; i++) {
        rc_interval interval = laps->pauses.at[i];
        double seconds = 0;
        idle_count += rc_clock_between(laps->clock, interval.from, interval.until, &seconds) &&
                      seconds >= LEAST_IDLE_SECONDS;
    }
    /* A wait for streamed weights hides the first pause of each call. */
    return 4 * idle_count > laps->pauses.count && step_seconds < MOST_HOST_SECONDS * laps->op_count;
}

static void judge(rc_pace *pace, const rc_laps *laps, double seconds) {
    /* Tapes are priced at the whole step's time, so plans use them only if nothing else fits. */
    double record_seconds = is_host_bound(laps, seconds) ? seconds / laps->op_count : 0;
    if (!laps->is_settled) {
        /* Stop lending a plan whose re-runs keep the GPU busy: a step's own plan would be
         * faster. */
        if (!laps->has_recomputed || record_seconds == 0)
            pace->lent_record_seconds = record_seconds;
    } else if (pace->record_seconds == 0) {
        pace->record_seconds = pace->lent_record_seconds = record_seconds;
        pace->usual_seconds = seconds;
        pace->is_known = pace->record_seconds == 0;
    } else if (seconds < pace->usual_seconds) {
        pace->is_known = true;
    } else if (++pace->tried_steps == MOST_TRIED_STEPS) {
        *pace = (rc_pace){.is_known = true};
    }
}

void rc_pace_learn(recoup_ledger *ledger) {
    rc_laps *laps = &ledger->laps;
    double seconds = 0;
    if (laps->end == RC_NO_MARK ||
        !rc_clock_between(laps->clock, laps->pauses.at[0].from, laps->end, &seconds))
        return;
    laps->end = RC_NO_MARK;
    for (size_t i = 0; i < ledger->traces.count; i++)
        if (ledger->traces.at[i]->pace.timed_in == laps->step_number)
            judge(&ledger->traces.at[i]->pace, laps, seconds);
}
