/* A step that matches a trace exactly only has its levels compared with the trace's. Any other step
 * is *guarded*: its calls keep what there is room for, and shed values when the room is needed.
 * That is never too late, as a value can be dropped at any time before its backward. So a forecast
 * only has to reach to the next block, and an error in the rest costs no more than time. */
#include "step/guard.h"

#include "budget/limit.h"
#include "step/lingering.h"
#include "step/measure.h"
#include "step/need.h"
#include "step/room.h"
#include "tape/cell.h"

void rc_guard_add_client(const recoup_client *client) {
    rc_step_state *step = &client->ledger->step;
    if (client->policy.kind != RECOUP_POLICY_AUTO) return;
    step->limit_bytes =
        RC_MIN(step->limit_bytes, rc_budget_aim_bytes(client->budget, &client->start));
    step->alarm_bytes =
        RC_MIN(step->alarm_bytes, rc_budget_alarm_bytes(client->budget, &client->start));
}

/* A step that follows a measured plan may reach that plan's peak even above the limit, since the
 * plan is then the floor. */
static int64_t or_as_planned(const rc_step_state *step, int64_t limit_bytes) {
    const rc_plan *plan = step->forecast.plan;
    if (step->is_guarded || !plan) return limit_bytes;
    double peak_bytes = (double)(plan->shown.peak_bytes + step->reserve_bytes);
    return RC_MAX(limit_bytes, (int64_t)(peak_bytes * (1 + RC_PLAN_TOLERANCE)));
}

void rc_guard_set_alarm(recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    const recoup_host *host = &ledger->device.host;
    if (!host->set_alarm) return;
    int64_t bytes = INT64_MAX;
    if (step->calls.count && step->alarm_bytes != INT64_MAX && !step->meter.has_failed)
        bytes = or_as_planned(step, step->alarm_bytes) + step->meter.start_bytes -
                step->meter.record_bytes;
    if (bytes != ledger->alarm_bytes) host->set_alarm(host->context, bytes);
    ledger->alarm_bytes = bytes;
}

/* Sheds until `bytes` more fit under the limit, and returns whether they do. */
static bool make_room(recoup_ledger *ledger, int64_t bytes) {
    rc_step_state *step = &ledger->step;
    if (step->limit_bytes == INT64_MAX) return true;
    bool has_room = rc_used_bytes(step) + bytes <= or_as_planned(step, step->limit_bytes);
    if (!has_room) {
        step->is_guarded = true;
        has_room = rc_room_shed_to(ledger, step->limit_bytes - bytes);
    }
    step->transfer_room_bytes =
        step->limit_bytes - bytes - rc_used_bytes(step) + step->meter.moving_bytes;
    return has_room;
}

/* Guards the rest of the step if its level is further above the trace's than the plan has room
 * for. */
static void compare_with_plan(recoup_ledger *ledger, int64_t level_bytes, int64_t traced_bytes) {
    rc_step_state *step = &ledger->step;
    int64_t peak_bytes = step->forecast.plan->shown.peak_bytes + level_bytes - traced_bytes;
    step->is_guarded |= peak_bytes > or_as_planned(step, step->limit_bytes);
}

static bool is_budgeted(const rc_step_state *step) {
    return step->limit_bytes && step->limit_bytes != INT64_MAX;
}

void rc_guard_forward(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    rc_tape *tape = &call->tape;
    bool was_guarded = step->is_guarded;
    if (!was_guarded)
        compare_with_plan(
            ledger, call->entry_level_bytes,
            step->forecast.profile.calls.at[call->number].measured.forward_level_bytes);
    if (!step->is_guarded) return;
    if (!step->limit_bytes && (call->begins_pass || !was_guarded)) rc_room_shed_to(ledger, 0);
    if (!is_budgeted(step)) return;
    rc_forward_need need = rc_need_in_forward(call);
    bool can_go_lean = tape->holding != RC_HOLDS_LEAN_GUIDE;
    /* If no shedding can make the call fit, it runs lean, and earlier calls keep their values. */
    bool is_hopeless = step->meter.level_bytes + need.bytes > step->limit_bytes;
    if (can_go_lean && (is_hopeless || !make_room(ledger, need.bytes))) rc_tape_go_lean(tape);
    int64_t bytes = tape->holding == RC_HOLDS_LEAST ? need.lean_bytes : need.bytes;
    if (!ledger->device.host.set_alarm) bytes = RC_MAX(bytes, need.worst_bytes);
    make_room(ledger, bytes);
}

static int64_t room_for_gap(const recoup_tape *call, rc_gap_kind kind) {
    const recoup_ledger *ledger = call->ledger;
    /* A tensor library with `set_alarm` announces each large allocation, so nothing is guessed. */
    if (kind == RC_AFTER_MODEL && ledger->device.host.set_alarm && ledger->step.limit_bytes)
        return 0;
    return rc_rises_room_bytes(&call->client->rises[kind], call->size_bytes);
}

static void begin_gap(recoup_tape *call, rc_gap_kind kind) {
    rc_step_state *step = &call->ledger->step;
    step->gap = (rc_gap){.call = call, .kind = kind, .level_bytes = step->meter.level_bytes};
    step->meter.gap_peak_bytes = step->meter.level_bytes;
}

/* Each call into the engine in the middle of a gap ends one rise of memory, and begins the next. */
static void note_rise(rc_step_state *step) {
    rc_gap *gap = &step->gap;
    gap->rise_bytes = RC_MAX(gap->rise_bytes, step->meter.gap_peak_bytes - gap->level_bytes);
    gap->level_bytes = step->meter.gap_peak_bytes = step->meter.level_bytes;
}

void rc_guard_end_gap(recoup_ledger *ledger) {
    rc_step_state *step = &ledger->step;
    rc_gap *gap = &step->gap;
    if (gap->call && !step->meter.has_failed) {
        note_rise(step);
        rc_rises_add(&gap->call->client->rises[gap->kind],
                     (rc_rise){gap->call->size_bytes, gap->rise_bytes});
        if (gap->kind == RC_AFTER_MODEL)
            step->loss_bytes = RC_MAX(step->loss_bytes, gap->rise_bytes);
    }
    gap->call = NULL;
}

void rc_guard_after_call(recoup_tape *call) {
    rc_step_state *step = &call->ledger->step;
    if (step->is_guarded && is_budgeted(step))
        make_room(call->ledger, room_for_gap(call, RC_AFTER_CALL));
    begin_gap(call, RC_AFTER_CALL);
}

/* A plan knows only the loss of the step that it was made from. */
static bool is_planned_for(const rc_step_state *step, int64_t loss_bytes) {
    const rc_trace *trace = step->forecast.trace;
    return !step->is_guarded && trace &&
           (double)loss_bytes <= (double)trace->loss_bytes * (1 + RC_PLAN_TOLERANCE);
}

void rc_guard_after_model(recoup_tape *last_call) {
    rc_step_state *step = &last_call->ledger->step;
    int64_t bytes = room_for_gap(last_call, RC_AFTER_MODEL);
    if (!is_planned_for(step, bytes) && (step->limit_bytes || !step->is_guarded))
        make_room(last_call->ledger, bytes);
    begin_gap(last_call, RC_AFTER_MODEL);
}

/* The call itself sheds last, because its backward must recompute at once whatever it drops. */
static void shrink_backward(recoup_tape *call) {
    rc_step_state *step = &call->ledger->step;
    if (!rc_tape_can_shed(&call->tape)) return;
    int64_t bytes = RC_UNKNOWN_BYTES;
    while (rc_used_bytes(step) + bytes > step->limit_bytes && rc_tape_drop_cheapest(&call->tape))
        bytes = rc_need_in_backward(call);
    if (rc_used_bytes(step) + bytes > step->limit_bytes)
        rc_need_trim_to(call, step->limit_bytes - rc_used_bytes(step));
}

void rc_guard_backward(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    if (!step->is_guarded && call->number < step->forecast.profile.calls.count) {
        const rc_call *traced = &step->forecast.profile.calls.at[call->number];
        compare_with_plan(ledger, step->meter.level_bytes, traced->measured.backward_level_bytes);
    }
    if (!step->is_guarded || !is_budgeted(step) || call->has_backward) return;
    if (!make_room(ledger, rc_need_in_backward(call))) shrink_backward(call);
}

void rc_guard_after_backward(recoup_tape *call) {
    rc_step_state *step = &call->ledger->step;
    rc_gap_kind kind = call->begins_pass ? RC_AFTER_MODELS_BACKWARD : RC_AFTER_BACKWARD;
    if (!call->number || !(step->is_guarded || call->begins_pass || call->tape.is_measured)) return;
    rc_meter_read(&step->meter);
    int64_t bytes = room_for_gap(call, kind);
    /* The backward of the previous pass's loss comes next. */
    int64_t loss_bytes =
        call->begins_pass
            ? room_for_gap(call->ledger->step.calls.at[call->number - 1], RC_AFTER_MODEL)
            : 0;
    if (!is_planned_for(step, loss_bytes) && is_budgeted(step))
        make_room(call->ledger, RC_MAX(bytes, loss_bytes));
    begin_gap(call, kind);
}

/* Sheds from the other calls first, and then from one that is being recorded. */
static void shed_all_to(recoup_ledger *ledger, int64_t most_bytes) {
    rc_step_state *step = &ledger->step;
    step->is_guarded = true;
    rc_measure_poll(ledger);
    rc_meter_read(&step->meter);
    if (rc_room_shed_to(ledger, most_bytes)) return;
    rc_tape *latest = &step->calls.at[step->calls.count - 1]->tape;
    if (latest->phase != RC_RECORDING) return;
    rc_tape_go_lean(latest);
    rc_meter_read(&step->meter);
}

/* The next operation in a gap is assumed to need as much as the largest rise seen in such a gap. */
static int64_t room_for_operation(rc_step_state *step) {
    const rc_gap *gap = &step->gap;
    note_rise(step);
    int64_t known_bytes = room_for_gap(gap->call, gap->kind);
    if (is_planned_for(step, RC_MAX(gap->rise_bytes, known_bytes))) return 0;
    return gap->rise_bytes > known_bytes ? RC_NEW_RISE_CAUTION * gap->rise_bytes : known_bytes;
}

bool recoup_step_has_ample_room(const recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    const rc_forecast *forecast = &step->forecast;
    if (!step->calls.count || step->is_guarded || step->is_measuring || step->passes != 1 ||
        (forecast->profile.calls.at[0].program->graph.flags & RECOUP_RETAINED))
        return false;
    const recoup_plan *plan = &forecast->plan->shown;
    int64_t cap_bytes = step->calls.at[0]->client->start.cap_bytes;
    /* Where the GPU waits for the CPU, watching each operation costs time, and is worthwhile only
     * on a nearly full GPU. */
    if (forecast->links.request.record_seconds > 0 && cap_bytes)
        return rc_leaves_ample_room(plan, cap_bytes);
    return plan->peak_bytes < step->limit_bytes / 2;
}

/* Whether only backward is left, with ample room: no loss or further pass can need more. */
static bool is_out_of_danger(const recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    return step->phase == RC_IN_BACKWARD && recoup_step_has_ample_room(ledger) &&
           !(step->current->tape.graph.flags & RECOUP_RETAINED);
}

bool recoup_step_make_room(recoup_ledger *ledger, int64_t bytes) {
    rc_step_state *step = &ledger->step;
    if (!step->calls.count) return step->phase == RC_IN_FORWARD || ledger->lingering;
    if (is_out_of_danger(ledger)) return false;
    if (step->phase == RC_IN_FORWARD &&
        step->calls.at[step->calls.count - 1]->tape.phase == RC_RETIRED &&
        step->calls.at[0]->tape.phase == RC_RETIRED)
        return false; /* the graph has been dropped */
    /* rc_guard_forward or rc_guard_backward has made room for a block. */
    bool is_in_block = bytes <= 0 && !step->gap.call;
    /* A GPU's counters give only a bound on the peak between two readings. The bound is tight over
     * one operation, but over a stretch of backward it adds up all the temporaries, and inflates
     * the floor. */
    if (!is_in_block || step->stretch.kind == RC_IN_EVENT) rc_meter_read(&step->meter);
    if (is_in_block) return true;
    bytes = bytes > 0 ? RC_MIN(bytes, RC_UNKNOWN_BYTES) : room_for_operation(step);
    if (rc_used_bytes(step) + bytes <= or_as_planned(step, step->alarm_bytes)) return true;
    rc_stretch stretch = rc_measure_pause(ledger);
    shed_all_to(ledger, step->limit_bytes - bytes);
    rc_measure_resume(stretch);
    rc_guard_set_alarm(ledger);
    rc_check(ledger);
    return true;
}

bool recoup_step_shed(recoup_ledger *ledger) {
    rc_step_state *step = &ledger->step;
    if (!step->calls.count) return rc_lingering_shed(ledger);
    rc_stretch stretch = rc_measure_pause(ledger);
    rc_meter_read(&step->meter);
    int64_t used_bytes = rc_used_bytes(step);
    /* An allocation has just failed, so the limit is lowered to what is in use. */
    if (is_budgeted(step)) step->limit_bytes = RC_MAX(RC_MIN(step->limit_bytes, used_bytes), 1);
    step->transfer_room_bytes = 0;
    shed_all_to(ledger, used_bytes - 1 - (RC_MAX(step->meter.held_bytes, 0) / RC_SHARES_TO_SHED));
    bool has_freed = rc_used_bytes(step) < used_bytes || rc_lingering_shed(ledger);
    rc_measure_resume(stretch);
    rc_check(ledger);
    return has_freed;
}
