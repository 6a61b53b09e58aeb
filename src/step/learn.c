#include "step/learn.h"

#include "budget/limit.h"

static rc_sample sample_of(const recoup_tape *call) {
    const rc_tape *tape = &call->tape;
    return (rc_sample){.graph = &tape->graph,
                       .step_number = call->ledger->step.number,
                       .expected = tape->guide.program,
                       .structure = tape->signature,
                       .signatures = tape->signatures.at,
                       .entry_level_bytes = call->entry_level_bytes,
                       .has_backward = call->has_backward};
}

recoup_status rc_learn_forward(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_sample sample = sample_of(call);
    return rc_programs_learn_forward(&ledger->programs, &sample, &ledger->device.traits,
                                     &call->info);
}

/* The peak after backward's last use or drop of a ticket comes from whatever runs next. So it is
 * stored with this call, and not in the program, which other calls share. */
static void split_off_tail(recoup_tape *call) {
    recoup_graph *graph = &call->tape.graph;
    call->info.measured.after_backward_bytes = 0;
    if (!call->has_backward || !graph->event_count) return;
    recoup_event *last = &graph->events[graph->event_count - 1];
    call->info.measured.after_backward_bytes = RC_MAX(last->peak_bytes, last->level_bytes);
    /* This peak may include a restored value, which an option counts as freed by then. */
    if (last->kind != RECOUP_EVENT_USE) last->peak_bytes = last->level_bytes;
    for (int32_t i = 0; i < graph->event_count; i++)
        graph->events[i].peak_bytes =
            RC_MAX(graph->events[i].peak_bytes, graph->events[i].level_bytes);
}

/* Calls of one program differ in backward: only the first of them makes the weights' gradients. */
static void note_backward_excess(const recoup_tape *call) {
    const recoup_graph *graph = &call->tape.graph;
    int32_t first = 0;
    while (first < graph->event_count && graph->events[first].kind == RECOUP_EVENT_EARLY_DROP)
        first++;
    if (first == graph->event_count) return;
    int64_t bytes = call->info.measured.backward_level_bytes - graph->events[first].level_bytes;
    call->client->backward_excess_bytes = RC_MAX(call->client->backward_excess_bytes, bytes);
}

static recoup_status learn_call(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    recoup_call *measured = &call->info.measured;
    split_off_tail(call);
    /* A call's backward may come in a later step, as a GAN generator's does after its critic's. The
     * modelled backward is then used instead, or recomputing would seem to cost nothing. */
    bool is_pending = !call->has_backward && call->tape.phase != RC_RETIRED;
    rc_sample sample = sample_of(call);
    if (!is_pending) RC_TRY(rc_programs_learn_backward(&ledger->programs, &sample, &call->info));
    if (call->has_backward) note_backward_excess(call);
    measured->forward_level_bytes = rc_forward_level_bytes(call->info.program, &call->tape.graph);
    measured->after_forward_bytes = RC_MAX(measured->after_forward_bytes, 0);
    if (is_pending) {
        measured->backward_level_bytes = measured->forward_level_bytes;
        call->marks.events.count = 0;
    }
    if (call->is_timed)
        rc_timing_add(&ledger->timed_calls, call->info.program, ledger->step.number, &call->marks);
    return RECOUP_OK;
}

static recoup_status add_trace(recoup_ledger *ledger) {
    rc_step_state *step = &ledger->step;
    rc_trace *trace = NULL;
    if (!RC_NEW(trace, 1)) return rc_no_memory();
    *trace = (rc_trace){.profile.lead_in_bytes = step->lead_in_bytes,
                        .measurements = 1,
                        .seen_in = step->number,
                        .pace.timed_in = step->number,
                        .held_bytes = step->held_bytes,
                        .lasting_bytes = step->meter.level_bytes,
                        .loss_bytes = step->loss_bytes,
                        .peak_bytes = step->meter.likely_bytes,
                        .doubt_bytes = step->meter.likely_bytes - step->meter.least_bytes};
    recoup_status status = RECOUP_OK;
    for (size_t i = 0; i < step->calls.count && status == RECOUP_OK; i++) {
        recoup_tape *call = step->calls.at[i];
        if (call->tape.is_measured) status = learn_call(call);
        if (status == RECOUP_OK) status = rc_profile_append(&trace->profile, &call->info);
    }
    step->forecast.trace = NULL; /* rc_traces_add may free the old trace */
    if (status == RECOUP_OK) return rc_traces_add(&ledger->traces, trace);
    rc_trace_free(trace);
    return status;
}

recoup_status rc_learn_step(recoup_ledger *ledger) {
    rc_step_state *step = &ledger->step;
    rc_forecast *forecast = &step->forecast;
    rc_trace *trace = forecast->trace;
    if (step->is_spoiled) return RECOUP_OK;
    if (!forecast->is_exact || !forecast->plan || !trace || trace->measurements < RC_MEASUREMENTS ||
        step->calls.count != trace->profile.calls.count)
        return add_trace(ledger);
    trace->seen_in = step->number;
    /* A larger loss is left to the guard, which costs less than correcting the plan. */
    bool is_plans_fault =
        !step->is_guarded &&
        (double)step->loss_bytes <= (double)trace->loss_bytes * (1 + RC_PLAN_TOLERANCE);
    int64_t excess_bytes =
        step->meter.least_bytes - step->reserve_bytes - forecast->plan->shown.peak_bytes;
    if (is_plans_fault) trace->correction_bytes = RC_MAX(trace->correction_bytes, excess_bytes);
    return RECOUP_OK;
}

void rc_learn_times(recoup_ledger *ledger) {
    if (ledger->device.clock && ledger->step.phase == RC_BETWEEN_STEPS)
        rc_timing_read(&ledger->timed_calls, ledger->device.clock, &ledger->programs,
                       ledger->step.number);
}
