/* The tensor library's reports of a call's forward. The tape records them; the step measures and
 * guides. */
#include "step/forecast.h"
#include "step/guard.h"
#include "step/measure.h"
#include "step/pace.h"
#include "step/schedule.h"
#include "step/step.h"
#include "tape/close.h"
#include "tape/record.h"
#include "tape/replay.h"
#include "tape/watch.h"

#include <string.h>

static recoup_status with_planning_time(recoup_status (*decide)(recoup_tape *), recoup_tape *call) {
    double began_seconds = rc_now_seconds();
    recoup_status status = decide(call);
    call->ledger->step.plan_seconds += rc_now_seconds() - began_seconds;
    return status;
}

static recoup_status start_recording(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    rc_tape *tape = &call->tape;
    rc_measure_pause(ledger);
    RC_TRY(rc_step_end_watch(ledger));
    rc_measure_poll(ledger);
    const rc_gap *gap = &step->gap;
    call->begins_pass =
        !gap->call || gap->kind == RC_AFTER_MODEL || gap->call->client != call->client;
    step->passes += call->begins_pass;
    RC_TRY(with_planning_time(rc_forecast_entry, call));
    bool is_compiled = (tape->graph.flags & RECOUP_COMPILED) != 0;
    bool recomputes = rc_rule_recomputes(tape->rule) && !tape->is_untaped;
    /* An operation may write to a tensor after it is saved, so a tape that drops or offloads values
     * must see every operation. */
    tape->wants_operations = (recomputes || rc_rule_offloads(tape->rule)) && !is_compiled &&
                             call->way == RECOUP_WAY_TAPE;
    tape->rerun = tape->guide.rerun && !tape->is_untaped;
    const rc_program *program = tape->guide.program;
    bool may_shed_by_rerun =
        tape->holding == RC_HOLDS_GUIDE_AND_RESERVES && program &&
        (program->graph.flags & (RECOUP_RERUNNABLE | RECOUP_COMMUNICATES)) == RECOUP_RERUNNABLE;
    tape->may_rerun = recomputes && (tape->rerun || !tape->is_planned || may_shed_by_rerun);
    tape->is_measured = step->is_measuring && !tape->is_untaped;
    tape->signature = is_compiled + (2U * tape->wants_operations);
    call->is_timed = tape->is_measured && ledger->device.clock &&
                     !(program && program->timed_steps >= RC_MEASUREMENTS);
    rc_meter_read(&step->meter);
    rc_guard_end_gap(ledger);
    call->entry_level_bytes = step->meter.level_bytes;
    rc_pace_begin_pause(call);
    return RECOUP_OK;
}

static void note_entry(const recoup_client *client, const recoup_entry *entry) {
    recoup_ledger *ledger = client->ledger;
    rc_block *block = client->blocks.at[entry->block];
    bool can_checkpoint = entry->can_checkpoint && ledger->device.host.drop_saves;
    if (block->can_checkpoint != can_checkpoint &&
        ledger->step.forecast.links.request.record_seconds > 0)
        ledger->programs.changes++;
    block->can_checkpoint = can_checkpoint;
}

recoup_status recoup_tape_begin(recoup_client *client, const recoup_entry *entry,
                                recoup_tape **tape) {
    recoup_ledger *ledger = client->ledger;
    rc_step_state *step = &ledger->step;
    if (!recoup_step_has(client)) return rc_fail(RECOUP_INVALID, "no step has begun");
    if (entry->block < 0 || (size_t)entry->block >= client->blocks.count || entry->index < 0)
        return rc_fail(RECOUP_INVALID, "there is no block %d", entry->block);
    recoup_tape *call = NULL;
    if (!RC_RESERVE(step->calls, step->calls.count + 1) || !RC_NEW(call, 1)) return rc_no_memory();
    rc_rule rule = rc_policy_rule(&client->policy, entry->block, entry->index);
    note_entry(client, entry);
    client->references++;
    *call = (recoup_tape){.references = 1,
                          .client = client,
                          .ledger = ledger,
                          .tape = {.device = &ledger->device,
                                   .tiers = &client->tiers,
                                   .writes = &client->blocks.at[entry->block]->writes,
                                   .meter = &step->meter,
                                   .host_call = entry->call,
                                   .rule = rule,
                                   .graph.flags = entry->compiled ? RECOUP_COMPILED : 0},
                          .info = {.measured = {.block = entry->block,
                                                .index = entry->index,
                                                .after_forward_bytes = RC_NO_BYTES},
                                   .scale = 1,
                                   .client = client->id,
                                   .key = entry->key + entry->compiled,
                                   .kind = entry->kind,
                                   .accumulating = client->start.accumulating,
                                   .rule = rule},
                          .number = step->calls.count,
                          .expected_scale = 1,
                          .boldest_way = entry->boldest_way,
                          .cheapest_at_bytes = -1,
                          .entry_peak_bytes = RC_NO_BYTES};
    memcpy(call->info.sizes, entry->sizes, sizeof entry->sizes);
    recoup_status status = start_recording(call);
    if (status != RECOUP_OK) {
        rc_forecast_clear(&step->forecast);
        step->is_guarded = true;
        rc_call_release(call);
        return status;
    }
    call->references++;
    step->calls.at[step->calls.count++] = call;
    rc_measure_resume((rc_stretch){RC_IN_OPERATION, call});
    *tape = call;
    return rc_checked(ledger, RECOUP_OK);
}

recoup_way recoup_tape_planned_way(const recoup_tape *call) { return call->planned_way; }

bool recoup_tape_wants_operations(const recoup_tape *call) { return call->tape.wants_operations; }

bool recoup_tape_may_rerun(const recoup_tape *call) { return call->tape.may_rerun; }

bool recoup_tape_expects_rerun(const recoup_tape *call) { return call->tape.rerun; }

recoup_status recoup_tape_source(recoup_tape *call, void *tensor, int64_t bytes, uint32_t flags,
                                 recoup_id *value) {
    if (rc_is_in_step(call) && !call->tape.graph.value_count) rc_pace_end_pause(call);
    return rc_checked(call->ledger, rc_record_source(&call->tape, tensor, bytes, flags, value));
}

static rc_moment last_moment_of(const recoup_tape *call) {
    return rc_forward_moment(call->number + 1, 0) - 1;
}

/* Makes room for the call. This waits for the arguments, since only they show how large a call with
 * a new shape is. */
static void begin_computing(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    if (call->has_begun || !rc_is_in_step(call) || call->tape.phase != RC_RECORDING) return;
    call->has_begun = true;
    call->size_bytes = call->tape.largest_bytes;
    rc_stretch stretch = rc_measure_pause(ledger);
    rc_guard_forward(call);
    /* Transfers normally advance at each recorded operation. A call without a tape records none,
     * so the transfers that are due during it are dealt with now. */
    if (call->way != RECOUP_WAY_TAPE) rc_schedule_advance(ledger, last_moment_of(call));
    rc_measure_resume(stretch);
    rc_guard_set_alarm(ledger);
}

/* The tape has just added an operation, which is about to run. */
static void begin_op(recoup_tape *call) {
    if (!rc_is_in_step(call)) return;
    rc_measure_add_record(call);
    rc_schedule_advance(call->ledger,
                        rc_forward_moment(call->number, call->tape.graph.op_count - 1));
    rc_measure_begin_op(call);
    rc_guard_set_alarm(call->ledger);
}

static recoup_status add_point(recoup_tape *call) {
    rc_measure_before_op(call);
    RC_TRY(rc_record_point(&call->tape));
    begin_op(call);
    return RECOUP_OK;
}

/* A call that records no operations still needs *points*: placeholder operations under which its
 * memory and time are stored. */
static bool needs_points(const rc_tape *tape) {
    return !tape->wants_operations && !tape->is_untaped;
}

recoup_status recoup_tape_before(recoup_tape *call, uint64_t name, recoup_op_kind kind,
                                 const recoup_input *inputs, size_t input_count, bool *replayable,
                                 recoup_id *op) {
    begin_computing(call);
    rc_measure_before_op(call);
    rc_tries tries = {0};
    recoup_status status = RECOUP_OK;
    do {
        status = rc_record_before(&call->tape, name, kind, inputs, input_count, replayable);
    } while (rc_step_recovers(call->ledger, status, &tries));
    RC_TRY(status);
    *op = call->tape.graph.op_count - 1;
    begin_op(call);
    return rc_checked(call->ledger, RECOUP_OK);
}

recoup_status recoup_tape_after(recoup_tape *call, double flops, recoup_output *outputs,
                                size_t output_count) {
    rc_measure_end_op(call);
    RC_TRY(rc_record_after(&call->tape, flops, outputs, output_count));
    /* A re-run may skip this operation, but not the unreported ones after it. */
    if (output_count && outputs[0].reusable && needs_points(&call->tape)) RC_TRY(add_point(call));
    return rc_checked(call->ledger, RECOUP_OK);
}

void recoup_tape_step_aside(recoup_tape *call) {
    if (call->tape.is_measured && call->tape.phase == RC_RECORDING) rc_measure_pause(call->ledger);
}

static recoup_status save(recoup_tape *call, recoup_id value, void *tensor, bool is_hosts,
                          recoup_id *ticket) {
    if (!is_hosts || call->way != RECOUP_WAY_TAPE) begin_computing(call);
    RC_TRY(rc_record_save(&call->tape, value, tensor, is_hosts, ticket));
    /* The ticket exists already, so a failure here only discards the step's measurements. */
    if (needs_points(&call->tape) && add_point(call) != RECOUP_OK && rc_is_in_step(call))
        call->ledger->step.is_spoiled = true;
    rc_measure_add_record(call);
    return rc_checked(call->ledger, RECOUP_OK);
}

recoup_status recoup_tape_save(recoup_tape *call, recoup_id value, void *tensor,
                               recoup_id *ticket) {
    return save(call, value, tensor, false, ticket);
}

recoup_status recoup_tape_keep(recoup_tape *call, recoup_id value, void *tensor,
                               recoup_id *ticket) {
    return save(call, value, tensor, true, ticket);
}

/* The block's largest result, if it has any, is taken to be the hidden state. */
static void note_size(recoup_tape *call, const recoup_exit *exit) {
    const recoup_graph *graph = &call->tape.graph;
    int64_t result_bytes = 0;
    for (size_t i = 0; i < exit->result_count; i++)
        if (exit->results[i] >= 0 && exit->results[i] < graph->value_count)
            result_bytes = RC_MAX(result_bytes, graph->values[exit->results[i]].bytes);
    if (result_bytes) call->size_bytes = result_bytes;
}

/* The copies that tape/watch.c makes count towards the gap after the call. */
static recoup_status begin_watch(recoup_tape *call) {
    rc_tries tries = {0};
    recoup_status status = RECOUP_OK;
    do {
        status = call->tape.walk.graph ? RECOUP_OK : rc_tape_rewalk(&call->tape);
        if (status == RECOUP_OK) status = rc_tape_begin_watch(&call->tape);
    } while (rc_step_recovers(call->ledger, status, &tries));
    return status;
}

static recoup_status finish(recoup_tape *call, const recoup_exit *exit) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    rc_tape *tape = &call->tape;
    recoup_status status = exit->failed || tape->is_untaped ? RECOUP_OK : add_point(call);
    if (rc_is_in_step(call)) rc_pace_begin_pause(call);
    if (recoup_step_is_open(ledger) && rc_measure_pause(ledger).kind == RC_UNFILED)
        rc_meter_read(&step->meter);
    if (rc_is_in_step(call)) rc_pace_end_pause(call);
    if (rc_is_in_step(call) && (exit->failed || status != RECOUP_OK)) rc_step_abandon(ledger);
    rc_tape_close(tape, exit);
    call->info.witness = exit->witness;
    call->info.saved_bytes = exit->saved_bytes;
    if (rc_is_in_step(call) && step->phase == RC_IN_BACKWARD)
        step->is_spoiled = true; /* too late for a plan */
    else if (rc_is_in_step(call))
        status = with_planning_time(rc_forecast_exit, call);
    recoup_status trimmed = rc_tape_trim_to_needs(tape);
    RC_TRY(status);
    RC_TRY(trimmed);
    if (rc_is_in_step(call)) {
        note_size(call, exit);
        rc_measure_note_saved(call);
        if (call->way == RECOUP_WAY_KEEP) rc_call_count_hosts(call, call->saved_bytes);
        rc_guard_after_call(call);
    }
    RC_TRY(begin_watch(call));
    if (rc_is_in_step(call)) rc_schedule_advance(ledger, last_moment_of(call));
    return RECOUP_OK;
}

recoup_status recoup_tape_end(recoup_tape *call, recoup_exit *exit) {
    recoup_ledger *ledger = call->ledger;
    if (call->tape.phase != RC_RECORDING)
        return rc_fail(RECOUP_INVALID, "the tape has ended already");
    recoup_status status = finish(call, exit);
    if (status != RECOUP_OK && rc_is_in_step(call)) rc_step_abandon(ledger);
    exit->structure = call->tape.signature;
    exit->rerun = call->tape.rerun;
    exit->may_rerun = exit->rerun || call->tape.can_rerun_later;
    bool is_in_step = rc_is_in_step(call);
    rc_step_retire_if_done(call);
    if (!is_in_step) return status; /* the call may be gone, and the ledger with it */
    rc_measure_resume((rc_stretch){RC_AFTER_FORWARD, call});
    return rc_checked(ledger, status);
}
