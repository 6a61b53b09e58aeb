#include "step/step.h"

#include "budget/limit.h"
#include "step/admit.h"
#include "step/forecast.h"
#include "step/guard.h"
#include "step/learn.h"
#include "step/lingering.h"
#include "step/measure.h"
#include "step/pace.h"
#include "tape/cell.h"
#include "tape/replay.h"
#include "tape/restore.h"
#include "tape/watch.h"

bool recoup_step_has(const recoup_client *client) {
    const rc_step_state *step = &client->ledger->step;
    return step->phase == RC_IN_FORWARD && client->joined == step->number &&
           step->calls.count < RC_MAX_CALLS;
}

bool recoup_step_is_stale(const recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    if (step->phase == RC_IN_BACKWARD || step->calls.count >= RC_MAX_CALLS) return true;
    for (size_t i = 0; i < step->calls.count; i++) {
        const rc_tape *tape = &step->calls.at[i]->tape;
        if (tape->graph.save_count || tape->phase == RC_RECORDING) return tape->phase == RC_RETIRED;
    }
    return step->calls.count > 0 || (step->phase == RC_IN_FORWARD && step->meter.has_failed);
}

bool recoup_step_is_open(const recoup_ledger *ledger) {
    return ledger->step.phase != RC_BETWEEN_STEPS;
}

void rc_step_abandon(recoup_ledger *ledger) {
    rc_step_state *step = &ledger->step;
    step->phase = RC_BETWEEN_STEPS;
    step->stretch = (rc_stretch){RC_UNFILED, NULL};
    step->current = NULL;
    rc_forecast_clear(&step->forecast);
    for (size_t i = 0; i < step->calls.count; i++) {
        recoup_tape *call = step->calls.at[i];
        rc_tape_leave_step(&call->tape);
        if (call->tape.phase != RC_RETIRED) rc_lingering_add(call);
        call->is_timed = false;
        rc_call_release(call);
    }
    step->calls.count = 0;
    step->gap.call = NULL;
    rc_guard_set_alarm(ledger);
}

static void open_step(recoup_ledger *ledger, int64_t held_bytes, double began_seconds) {
    rc_step_state *step = &ledger->step;
    *step = (rc_step_state){.number = step->number + 1,
                            .phase = RC_IN_FORWARD,
                            .calls = step->calls,
                            .stretch.kind = RC_LEAD_IN,
                            .limit_bytes = INT64_MAX,
                            .alarm_bytes = INT64_MAX,
                            .transfer_room_bytes = INT64_MAX,
                            .held_bytes = held_bytes,
                            .began_seconds = began_seconds};
    ledger->device.costs = (rc_costs){0};
    ledger->device.is_interrupted = false;
    for (size_t i = 0; i < ledger->clients.count; i++)
        rc_tiers_begin_step(&ledger->clients.at[i]->tiers);
    rc_meter_start(&step->meter, &ledger->device.host);
}

/* A budget counts from the step's start, also for a client that joins later. */
static void count_from_steps_start(rc_meter *meter, recoup_start *start) {
    rc_meter_read(meter);
    int64_t grown_bytes = meter->level_bytes + meter->held_bytes;
    start->held_bytes = RC_MAX(start->held_bytes - grown_bytes, 0);
    start->free_bytes = RC_MAX(start->free_bytes + grown_bytes, 0);
    if (start->cap_bytes) start->cap_bytes = RC_MAX(start->cap_bytes + grown_bytes, 1);
}

recoup_status recoup_step_begin(recoup_client *client, const recoup_start *start) {
    recoup_ledger *ledger = client->ledger;
    rc_step_state *step = &ledger->step;
    RC_TRY(rc_start_check(start));
    if (recoup_step_is_stale(ledger)) rc_step_abandon(ledger);
    if (recoup_step_has(client)) return RECOUP_OK;
    double began_seconds = rc_now_seconds();
    recoup_start own = *start;
    if (recoup_step_is_open(ledger)) count_from_steps_start(&step->meter, &own);
    rc_learn_times(ledger);
    rc_pace_learn(ledger);
    RC_TRY(rc_admit(client, &own));
    if (!recoup_step_is_open(ledger)) open_step(ledger, own.held_bytes, began_seconds);
    step->plan_seconds += rc_now_seconds() - began_seconds;
    client->joined = step->number;
    client->start = own;
    rc_guard_add_client(client);
    return rc_checked(ledger, RECOUP_OK);
}

recoup_status rc_step_end_watch(recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    if (!step->calls.count) return RECOUP_OK;
    return rc_tape_end_watch(&step->calls.at[step->calls.count - 1]->tape);
}

recoup_status recoup_step_forward_done(recoup_ledger *ledger) {
    rc_step_state *step = &ledger->step;
    if (step->phase != RC_IN_FORWARD) return RECOUP_OK;
    if (!step->calls.count) {
        rc_step_abandon(ledger);
        return RECOUP_OK;
    }
    rc_stretch stretch = rc_measure_pause(ledger);
    recoup_status status = rc_step_end_watch(ledger);
    rc_measure_poll(ledger);
    recoup_tape *last = step->calls.at[step->calls.count - 1];
    if (step->gap.call == last && step->gap.kind == RC_AFTER_CALL) {
        rc_meter_read(&step->meter);
        rc_guard_end_gap(ledger);
        rc_guard_after_model(last);
    }
    rc_measure_resume(stretch);
    return rc_checked(ledger, status);
}

/* Later calls may have shown that an argument is shared. Plans then count it in the level, and not
 * as held by recoup, so it must be measured that way too. */
static void take_sharing_from_program(rc_tape *tape, const rc_program *program) {
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        uint32_t *flags = &tape->graph.values[id].flags;
        if (!(program->graph.values[id].flags & ~*flags & RECOUP_SHARED)) continue;
        *flags |= RECOUP_SHARED;
        tape->cells.at[id].lacks_anchor = true;
        rc_cell_count(tape, id);
    }
}

recoup_status rc_step_turn_to(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    RC_TRY(rc_step_end_watch(ledger));
    if (step->current) rc_tape_evict(&step->current->tape);
    step->phase = RC_IN_BACKWARD;
    step->current = call;
    if (call->tape.is_measured && call->info.program)
        take_sharing_from_program(&call->tape, call->info.program);
    rc_measure_poll(ledger);
    rc_meter_read(&step->meter);
    rc_guard_end_gap(ledger);
    rc_guard_backward(call);
    rc_guard_set_alarm(ledger);
    return RECOUP_OK;
}

void rc_step_revisit(recoup_ledger *ledger, recoup_tape *next) {
    if (ledger->revisited && ledger->revisited != next) rc_tape_evict(&ledger->revisited->tape);
    ledger->revisited = next;
}

bool rc_step_recovers(recoup_ledger *ledger, recoup_status status, rc_tries *tries) {
    const recoup_host *host = &ledger->device.host;
    if (status != RECOUP_HOST || tries->is_last || !host->ran_out || !host->ran_out(host->context))
        return false;
    /* `ran_out` has cleared the tensor library's error, so even if nothing was shed, one more try
     * is needed to raise it again. */
    tries->is_last = !recoup_step_shed(ledger) || ++tries->count == RC_MOST_TRIES;
    return true;
}

void rc_step_retire_if_done(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_tape *tape = &call->tape;
    if (tape->phase == RC_RECORDING || tape->live_tickets) return;
    rc_call_count_hosts(call, 0);
    rc_tape_retire(tape);
    rc_lingering_remove(call);
    if (ledger->revisited == call) ledger->revisited = NULL;
    if (tape->meter) tape->meter->record_bytes -= call->record_bytes;
    /* Once forward is over, the step needs only the tape's measurements. */
    if (ledger->step.phase == RC_IN_BACKWARD) {
        rc_tape_free_values(tape);
        if (!tape->is_measured) rc_graph_clear(&tape->graph);
    }
    rc_call_release(call);
}

static void add_bytes(recoup_bytes *sum, recoup_bytes bytes) {
    sum->kept_bytes += bytes.kept_bytes;
    sum->recomputed_bytes += bytes.recomputed_bytes;
    sum->offloaded_bytes += bytes.offloaded_bytes;
}

/* What is the same for all of the step's clients. */
static recoup_stats sum_up(const recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    const rc_plan *plan = step->has_shed ? NULL : step->forecast.plan;
    int64_t predicted_bytes =
        plan ? plan->shown.peak_bytes + step->reserve_bytes + rc_correction_bytes(&step->forecast)
             : 0;
    int64_t peak_bytes = step->meter.likely_bytes;
    /* Readings that are far apart may leave wide bounds. */
    for (size_t i = 0; i < step->calls.count; i++)
        if (plan && !step->calls.at[i]->tape.is_measured)
            peak_bytes = RC_MIN(peak_bytes, RC_MAX(step->meter.least_bytes, predicted_bytes));
    const rc_costs *costs = &ledger->device.costs;
    recoup_stats stats = {.peak_bytes = peak_bytes,
                          .predicted_peak_bytes = plan ? predicted_bytes : peak_bytes,
                          .step_seconds = rc_now_seconds() - step->began_seconds,
                          .replay_seconds = costs->replay_seconds,
                          .stall_seconds = costs->stall_seconds,
                          .plan_seconds = step->plan_seconds,
                          .replay_flops = costs->replay_flops};
    /* The CPU runs ahead of a GPU, so times taken on the CPU mean nothing. Use the plan's. */
    if (ledger->device.traits.ordinal != RECOUP_CPU && plan) {
        stats.replay_seconds = plan->shown.replay_seconds;
        stats.stall_seconds = plan->shown.stall_seconds;
    }
    return stats;
}

static void report_to(recoup_client *client, recoup_stats stats) {
    const rc_step_state *step = &client->ledger->step;
    stats.steps = client->stats.steps + 1;
    stats.steps_over_budget = client->stats.steps_over_budget;
    for (size_t i = 0; i < client->block_bytes.count; i++)
        client->block_bytes.at[i] = (recoup_bytes){0};
    for (size_t i = 0; i < step->calls.count; i++) {
        const recoup_tape *call = step->calls.at[i];
        if (call->client != client) continue;
        recoup_bytes bytes = call->tape.bytes;
        if (call->way == RECOUP_WAY_KEEP) bytes.kept_bytes += call->saved_bytes;
        if (call->way == RECOUP_WAY_CHECKPOINT) bytes.recomputed_bytes += call->saved_bytes;
        add_bytes(&client->block_bytes.at[call->info.measured.block], bytes);
        add_bytes(&stats.bytes, bytes);
        stats.rerun_calls += call->tape.rerun || call->was_rerun_by_host;
    }
    client->stats = stats;
}

recoup_status recoup_step_end(recoup_ledger *ledger) {
    rc_step_revisit(ledger, NULL);
    rc_step_state *step = &ledger->step;
    if (step->phase != RC_IN_BACKWARD) return RECOUP_OK;
    if (rc_measure_pause(ledger).kind == RC_UNFILED) rc_meter_read(&step->meter);
    for (size_t i = 0; i < step->calls.count; i++)
        step->is_spoiled |= step->calls.at[i]->tape.phase == RC_RECORDING;
    rc_guard_end_gap(ledger);
    step->is_spoiled |= step->meter.has_failed;
    rc_pace_end_step(ledger);
    recoup_stats stats = sum_up(ledger);
    for (size_t i = 0; i < ledger->clients.count; i++) {
        recoup_client *client = ledger->clients.at[i];
        if (client->joined != step->number) continue;
        report_to(client, stats);
        if (!step->meter.has_failed) rc_review_peak(client);
    }
    stats.steps = ledger->stats.steps + 1;
    ledger->stats = stats;
    recoup_status status = rc_learn_step(ledger);
    rc_step_abandon(ledger);
    rc_learn_times(ledger);
    rc_programs_prune(&ledger->programs);
    return rc_checked(ledger, status);
}
