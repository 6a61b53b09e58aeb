/* A step that begins like a trace follows that trace's plan, and is expected to end where the
 * shortest such trace does. Any other step keeps what it saves, and leaves it to guard.c to shed.
 * Only transfers must be planned ahead. So where there is a tier, the likeliest trace is scaled to
 * the step's sizes, and a plan is made for that *forecast*. */
#include "step/forecast.h"

#include "budget/limit.h"
#include "history/match.h"
#include "step/lean.h"
#include "step/learn.h"
#include "step/need.h"
#include "step/request.h"
#include "step/room.h"
#include "step/schedule.h"
#include "tape/watch.h"

/* A step that keeps departing from its forecasts is not worth planning for. */
enum { MOST_SCALED_PLANS = 3 };

/* The CPU's time to record one operation, and the share of a step that recording may take. */
#define RECORD_SECONDS 1e-5
#define CHEAP_TAPE_SHARE 0.01

/* After a call that did something unexpected, this many steps are measured. */
enum { STEPS_MEASURED_AFTER_SURPRISE = 64 };

void rc_forecast_clear(rc_forecast *forecast) {
    if (forecast->is_exact && forecast->trace && !forecast->trace->plan)
        forecast->trace->plan = forecast->plan;
    else
        rc_plan_free(forecast->plan);
    rc_profile_clear(&forecast->profile);
    rc_links_clear(&forecast->links);
    *forecast = (rc_forecast){0};
}

static int64_t find_limit_bytes(const rc_forecast *forecast, const recoup_client *leader) {
    int64_t limit_bytes = rc_request_limit_bytes(leader, &forecast->profile);
    if (!limit_bytes) return 0;
    if (!forecast->is_exact) limit_bytes -= (int64_t)((double)limit_bytes * RC_ESTIMATE_MARGIN);
    return RC_MAX(limit_bytes - rc_correction_bytes(forecast), 1);
}

/* Returns -1 if a block's shapes may depend on its data, which only a tape would see. */
static double count_operations(const recoup_profile *profile) {
    double op_count = 0;
    for (size_t i = 0; i < profile->calls.count; i++) {
        const rc_call *call = &profile->calls.at[i];
        const recoup_graph *graph = &call->program->graph;
        op_count += graph->op_count;
        for (recoup_id id = 0; (!i || call->program != call[-1].program) && id < graph->op_count;
             id++)
            if (graph->ops[id].kind == RECOUP_OP_DYNAMIC) return -1;
    }
    return op_count;
}

/* Without a tape, kept values can only be offloaded. */
static bool can_go_untaped(const recoup_client *leader) {
    const rc_step_state *step = &leader->ledger->step;
    const rc_forecast *forecast = &step->forecast;
    const recoup_plan *plan = &forecast->plan->shown;
    if (!forecast->plan->keeps_everything || !forecast->is_exact) return false;
    int64_t stuck_bytes = plan->bytes.kept_bytes - rc_tiers_free_bytes(&leader->tiers);
    return count_operations(&forecast->profile) * RECORD_SECONDS >
               CHEAP_TAPE_SHARE * plan->plain_seconds &&
           (double)stuck_bytes <= RC_MOST_UNSHEDDABLE_SHARE * (double)step->limit_bytes;
}

/* What a tape costs this step for each operation. A step that is being measured needs its tapes. */
static double find_record_seconds(const recoup_client *client) {
    const rc_step_state *step = &client->ledger->step;
    const rc_trace *trace = step->forecast.trace;
    if (!step->forecast.is_exact || count_operations(&step->forecast.profile) < 0) return 0;
    if (step->is_borrowing && trace->pace.record_seconds == 0)
        return trace->pace.lent_record_seconds;
    bool is_measured = step->number < client->measure_until && !step->is_borrowing;
    return is_measured ? 0 : trace->pace.record_seconds;
}

static bool is_worth_scaling(const recoup_tape *call) {
    const rc_step_state *step = &call->ledger->step;
    if (step->scaled_plans >= MOST_SCALED_PLANS) return false;
    return call->tape.rule != RC_RULE_PLANNED ||
           (step->limit_bytes && rc_tiers_free_bytes(&call->client->tiers));
}

/* Leaves the forecast without a trace if none is like the step so far. */
static recoup_status match(const recoup_tape *call, bool is_entering) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    rc_forecast *forecast = &step->forecast;
    rc_call *calls = NULL;
    if (!RC_NEW(calls, step->calls.count)) return rc_no_memory();
    for (size_t i = 0; i < step->calls.count; i++) {
        const recoup_tape *past = step->calls.at[i];
        calls[i] = past->info;
        if (!past->tape.is_measured || !past->info.program) continue;
        calls[i].measured.forward_level_bytes =
            rc_forward_level_bytes(past->info.program, &past->tape.graph);
        calls[i].measured.backward_level_bytes = RC_NO_BYTES;
    }
    rc_beginning beginning = {.calls = calls,
                              .count = step->calls.count,
                              .entering = is_entering ? &call->info : NULL,
                              .lead_in_bytes = step->lead_in_bytes,
                              .may_scale = is_worth_scaling(call)};
    forecast->trace = rc_match_trace(&ledger->traces, &beginning);
    recoup_status status = RECOUP_OK;
    if (forecast->trace)
        status = rc_match_forecast(forecast->trace, &beginning, &ledger->programs,
                                   &ledger->device.traits, &forecast->profile, &forecast->is_exact);
    rc_free(calls);
    return status;
}

/* On a nearly full GPU every operation is watched, in case it runs out of memory. That costs the
 * CPU as much as re-running half of the blocks. So a plan that nearly fills the GPU is made again,
 * with a limit halfway between the cap and what the step needs if it keeps nothing. */
static recoup_status leave_ample_room(const recoup_tape *call) {
    rc_forecast *forecast = &call->ledger->step.forecast;
    const recoup_plan *plan = &forecast->plan->shown;
    int64_t cap_bytes = call->client->start.cap_bytes;
    if (!cap_bytes || rc_leaves_ample_room(plan, cap_bytes)) return RECOUP_OK;
    rc_links links = forecast->links;
    links.request.limit_bytes =
        RC_MAX((cap_bytes + plan->peak_bytes - plan->bytes.kept_bytes) / 2, 1);
    if (links.request.limit_bytes >= plan->peak_bytes) return RECOUP_OK;
    rc_plan *leaner = NULL;
    RC_TRY(rc_request_plan(call->ledger, &forecast->profile, &links, &leaner));
    rc_plan *unused = leaner->shown.fits ? forecast->plan : leaner;
    if (leaner->shown.fits) forecast->plan = leaner;
    rc_plan_free(unused);
    return RECOUP_OK;
}

static recoup_status make_plan(const recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_forecast *forecast = &ledger->step.forecast;
    recoup_request *request = &forecast->links.request;
    rc_trace *trace = forecast->trace;
    rc_request_for(ledger, &forecast->profile, &forecast->links);
    request->limit_bytes = find_limit_bytes(forecast, call->client);
    request->record_seconds = find_record_seconds(call->client);
    if (forecast->is_exact && rc_trace_plan_serves(trace, request, rc_today(ledger))) {
        forecast->plan = trace->plan;
        trace->plan = NULL;
        return RECOUP_OK;
    }
    RC_TRY(rc_request_plan(ledger, &forecast->profile, &forecast->links, &forecast->plan));
    if (forecast->plan && request->record_seconds > 0) RC_TRY(leave_ample_room(call));
    forecast->is_new = true;
    rc_plan_drop_points(forecast->plan);
    if (forecast->is_exact) rc_trace_set_plan(trace, NULL, request, rc_today(ledger));
    return RECOUP_OK;
}

/* Leaves the step without a plan if no trace fits. */
static recoup_status forecast_anew(const recoup_tape *call, bool is_entering) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    rc_forecast *forecast = &step->forecast;
    rc_forecast_clear(forecast);
    step->failed_transfers = ledger->device.failed_transfers;
    step->is_guarded = true;
    RC_TRY(match(call, is_entering));
    if (forecast->trace) RC_TRY(make_plan(call));
    if (!forecast->trace || !forecast->plan) return RECOUP_OK;
    const recoup_plan *plan = &forecast->plan->shown;
    step->scaled_plans += !forecast->is_exact;
    /* A plan that does not fit uses memory up to its floor. It is followed only if that floor was
     * measured, and the traced step itself exceeded the limit. */
    const rc_trace *trace = forecast->trace;
    bool is_measured = forecast->is_exact &&
                       trace->peak_bytes > forecast->links.request.limit_bytes &&
                       (double)trace->doubt_bytes <= RC_PLAN_TOLERANCE * (double)plan->peak_bytes;
    if (!plan->fits && !is_measured) {
        step->is_forecast_over = true;
        rc_forecast_clear(forecast);
        return RECOUP_OK;
    }
    step->is_guarded = !forecast->is_exact || step->calls.count;
    forecast->is_untaped = !step->is_guarded && can_go_untaped(call->client);
    return RECOUP_OK;
}

static const rc_call *expected_call(const recoup_tape *call) {
    const rc_forecast *forecast = &call->ledger->step.forecast;
    if (!forecast->plan || call->number >= forecast->profile.calls.count) return NULL;
    const rc_call *expected = &forecast->profile.calls.at[call->number];
    return rc_same_block(expected, &call->info) ? expected : NULL;
}

/* The bytes of a call's *reserves*: the opaque values that it would have to hold, beyond these
 * fates, to be able to recompute whatever it sheds later. */
static int64_t reserve_bytes_of(const recoup_graph *graph, const uint8_t *fates, bool is_first) {
    int64_t bytes = 0;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        const recoup_value *value = &graph->values[id];
        bool is_used = value->first_use_at < graph->op_count || (value->flags & RECOUP_ARGUMENT);
        if (value->maker != RECOUP_NONE || !is_used || rc_is_held(fates[id])) continue;
        /* All calls share one copy of an argument that they have in common. */
        bool is_copied =
            value->bytes <= RC_SMALL_STATE_BYTES && (is_first || !(value->flags & RECOUP_ARGUMENT));
        bytes += is_copied ? value->bytes : rc_own_bytes(value);
    }
    return bytes;
}

/* Lets the call run without a tape. The guide then applies only to the arguments, which are the
 * first values of any tape. */
static recoup_status leave_to_host(recoup_tape *call, rc_program *program,
                                   const recoup_call_plan *planned) {
    call->way = call->planned_way;
    call->tape.is_untaped = true;
    call->saved_bytes = planned->bytes.recomputed_bytes;
    for (recoup_id id = 0; id < program->graph.value_count; id++)
        if (planned->fates[id] == RECOUP_KEEP && rc_rerun_makes(&program->graph.values[id]))
            call->saved_bytes += program->graph.values[id].bytes;
    RC_TRY(rc_guide_set(&call->tape.guide, program, planned->fates, planned->rerun));
    return rc_schedule_routes(call);
}

static recoup_status follow_plan(recoup_tape *call, const rc_call *expected) {
    rc_step_state *step = &call->ledger->step;
    const rc_forecast *forecast = &step->forecast;
    const recoup_call_plan *planned = &forecast->plan->shown.calls[call->number];
    rc_tape *tape = &call->tape;
    tape->is_planned = true;
    call->expected_scale = expected->scale;
    bool needs_tape = false;
    if (planned->untaped && rc_block_of(call)->can_checkpoint && !step->is_measuring) {
        call->planned_way = planned->rerun ? RECOUP_WAY_CHECKPOINT : RECOUP_WAY_KEEP;
        needs_tape = call->planned_way > call->boldest_way;
        if (!needs_tape) return leave_to_host(call, expected->program, planned);
    }
    /* Without a guide, a tape holds what a checkpoint would. */
    if (planned->untaped && planned->rerun) return RECOUP_OK;
    if (tape->rule == RC_RULE_PLANNED && !planned->rerun) {
        tape->is_untaped = forecast->is_untaped && !step->is_guarded && !needs_tape &&
                           step->number >= call->client->measure_until;
        if (tape->is_untaped) return RECOUP_OK;
        /* The plan does not know of reserves, so they get the room that it leaves. */
        int64_t bytes =
            reserve_bytes_of(&expected->program->graph, planned->fates, call->begins_pass);
        int64_t room_bytes = forecast->links.request.limit_bytes -
                             forecast->plan->shown.peak_bytes - step->reserve_bytes;
        if (!bytes || (bytes <= room_bytes && bytes < planned->bytes.kept_bytes)) {
            tape->holding = RC_HOLDS_GUIDE_AND_RESERVES;
            step->reserve_bytes += bytes;
        }
    }
    RC_TRY(rc_guide_set(&tape->guide, expected->program, planned->fates, planned->rerun));
    return rc_schedule_routes(call);
}

/* Nothing is kept before one whole step has shown what happens outside the blocks. */
static bool keeps_until_pressed(const recoup_tape *call) {
    return call->tape.rule == RC_RULE_PLANNED && call->ledger->step.limit_bytes &&
           !call->ledger->step.is_forecast_over && call->client->stats.steps;
}

/* What an earlier call like this one has had to shed is not worth holding in the first place. */
static recoup_status keep_until_pressed(recoup_tape *call) {
    const recoup_tape *like = rc_latest_like(call);
    rc_tape *tape = &call->tape;
    tape->holding = RC_HOLDS_SAVED;
    if (!like || !like->tape.has_shed || like->tape.is_untaped) return RECOUP_OK;
    uint8_t *fates = rc_tape_fates(&like->tape);
    if (!fates) return rc_no_memory();
    bool reruns = like->tape.rerun && !(like->tape.graph.flags & RECOUP_COMMUNICATES);
    recoup_status status = rc_guide_set(&tape->guide, like->info.program, fates, reruns);
    tape->has_shed = true;
    rc_free(fates);
    return status;
}

/* Measuring a short step takes the CPU several times as long as running it. So a step of a new
 * shape borrows the plan of a larger step that has been measured. */
static recoup_status borrow_plan(recoup_tape *call) {
    rc_step_state *step = &call->ledger->step;
    const rc_call *cover = rc_match_cover(&call->ledger->traces, &call->info);
    if (!cover) return RECOUP_OK;
    uint64_t own_key = call->info.key;
    call->info.key = cover->key;
    step->is_borrowing = true;
    RC_TRY(forecast_anew(call, true));
    if (step->is_guarded || !step->forecast.trace) {
        rc_forecast_clear(&step->forecast);
        call->info.key = own_key;
        step->is_borrowing = step->is_forecast_over = false;
        return RECOUP_OK;
    }
    step->is_spoiled = true;
    step->forecast.trace->seen_in = step->number;
    return RECOUP_OK;
}

recoup_status rc_forecast_entry(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    const rc_forecast *forecast = &step->forecast;
    const rc_call *expected = expected_call(call);
    if (step->is_borrowing && expected && rc_covers(expected, &call->info))
        call->info.key = expected->key;
    bool is_known = expected && (expected->estimated || rc_same_input(expected, &call->info));
    if (!is_known && (forecast->plan || !call->number)) {
        RC_TRY(forecast_anew(call, true));
        if (!call->number && !forecast->trace && !step->is_forecast_over) RC_TRY(borrow_plan(call));
        expected = expected_call(call);
        is_known = expected && (expected->estimated || rc_same_input(expected, &call->info));
    }
    step->is_guarded |= !is_known;
    step->is_measuring |=
        !is_known || !forecast->is_exact || !forecast->trace ||
        (!step->is_borrowing && (step->number < call->client->measure_until ||
                                 forecast->trace->measurements < RC_MEASUREMENTS));
    if (is_known) return follow_plan(call, expected);
    return keeps_until_pressed(call) ? keep_until_pressed(call) : rc_lean_entry(call);
}

static bool went_as_expected(const recoup_tape *call, const rc_call *expected) {
    const rc_tape *tape = &call->tape;
    if (!expected || !tape->is_planned) return false;
    if (tape->is_untaped)
        return call->info.witness == expected->witness &&
               call->info.saved_bytes <= expected->saved_bytes;
    return tape->signature == expected->program->structure && expected->scale == 1 &&
           (call->ledger->step.is_borrowing ||
            rc_graph_hash_sizes(&tape->graph) == expected->program->sizes);
}

/* The largest factor by which any value has grown, if any has. */
static double growth_over(const recoup_graph *graph, const recoup_graph *earlier) {
    double growth = 1;
    for (recoup_id id = 0; id < graph->value_count; id++)
        growth = RC_MAX(growth, (double)graph->values[id].bytes /
                                    (double)RC_MAX(earlier->values[id].bytes, 1));
    return growth;
}

/* A call with data-dependent sizes that ran the same operations as its guide takes the guide's
 * program, scaled up, as a bound on its backward. */
static void take_guides_program(recoup_tape *call) {
    const rc_tape *tape = &call->tape;
    rc_program *program = tape->guide.program;
    if (!program || tape->is_untaped || tape->signature != program->structure ||
        tape->graph.value_count != program->graph.value_count)
        return;
    call->info.program = rc_program_retain(program);
    call->info.scale = growth_over(&tape->graph, &program->graph);
}

static recoup_status find_program(recoup_tape *call, const rc_call *as_expected) {
    rc_step_state *step = &call->ledger->step;
    call->tape.is_measured &= !step->meter.has_failed;
    if (call->tape.is_measured) {
        RC_TRY(rc_learn_forward(call));
        rc_block_of(call)->structure = call->tape.signature;
    } else if (as_expected) {
        call->info.measured = as_expected->measured;
        call->info.program = rc_program_retain(as_expected->program);
    } else {
        step->is_spoiled = step->is_measuring = true;
        take_guides_program(call);
    }
    return RECOUP_OK;
}

/* Whether the rest of the pass would fit with ease, if each call held what this one does. */
static bool has_ample_room(recoup_tape *call) {
    const rc_step_state *step = &call->ledger->step;
    if (call->tape.rule != RC_RULE_PLANNED || !step->limit_bytes || call->tape.guide.program)
        return false;
    double held_bytes = 0;
    for (recoup_id id = 0; id < call->tape.graph.value_count; id++)
        if (call->tape.cells.at[id].place.buffer)
            held_bytes += (double)rc_own_bytes(&call->tape.graph.values[id]);
    double bytes = RC_PROJECTION_CAUTION * held_bytes * (double)rc_remaining_calls(call);
    return (double)(rc_used_bytes(step) + rc_need_in_backward(call)) + bytes <
           (double)step->limit_bytes;
}

/* Whether to choose the leanest way for the call now, and not to wait until room is short. */
static bool must_decide_now(recoup_tape *call) {
    const rc_tape *tape = &call->tape;
    bool is_open = (tape->graph.flags & RECOUP_RERUNNABLE) && !tape->can_rerun_later;
    if (is_open && !tape->rerun) return true;
    return !keeps_until_pressed(call) && !has_ample_room(call);
}

recoup_status rc_forecast_exit(recoup_tape *call) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    rc_tape *tape = &call->tape;
    const rc_call *expected = expected_call(call);
    bool is_as_expected = went_as_expected(call, expected);
    RC_TRY(find_program(call, is_as_expected ? expected : NULL));
    if (is_as_expected && step->failed_transfers == ledger->device.failed_transfers)
        return rc_decide_rerun(call, tape->rerun);
    if (expected && !is_as_expected && !expected->estimated)
        call->client->measure_until = step->number + STEPS_MEASURED_AFTER_SURPRISE;
    rc_guide_drop_routes(&tape->guide);
    if (!step->matches_no_past_step) RC_TRY(forecast_anew(call, false));
    step->matches_no_past_step = !step->forecast.plan;
    return must_decide_now(call) ? rc_lean_exit(call) : rc_decide_rerun(call, tape->rerun);
}
