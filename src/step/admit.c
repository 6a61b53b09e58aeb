/* A budget is refused only on measured memory. Margins, room for optimizer state that may never
 * come, and uncertainty in the readings make plans leaner, but never cause a refusal. */
#include "step/admit.h"

#include "budget/limit.h"
#include "step/request.h"

static void note_shortfall(recoup_client *client, const recoup_start *start, int64_t peak_bytes) {
    recoup_budget budget = client->budget;
    int64_t floor_bytes = recoup_budget_floor_bytes(budget.kind, start, peak_bytes);
    client->shortfall = (recoup_shortfall){.budget_bytes = rc_budget_bytes(budget, start),
                                           .floor_bytes = floor_bytes,
                                           .held_bytes = rc_budget_held_bytes(budget.kind, start),
                                           .offloaded_floor_bytes = floor_bytes,
                                           .block = RECOUP_NONE};
}

/* The very first call runs before anything is known, and so offloads nothing that it can replay. */
static recoup_status find_offloaded_floor(recoup_profile *profile, int64_t *peak_bytes) {
    recoup_link endless = {
        .capacity_bytes = SIZE_MAX, .out_bytes_per_second = 1e9, .in_bytes_per_second = 1e9};
    recoup_request request = {.links = {endless}, .link_count = 1};
    for (size_t i = 0; i < profile->calls.count; i++) profile->calls.at[i].tiers = i > 0;
    rc_plan *plan = NULL;
    RC_TRY(rc_plan_new(profile, &request, &plan));
    *peak_bytes = plan->shown.peak_bytes;
    rc_plan_free(plan);
    return RECOUP_OK;
}

static recoup_status refuse(recoup_client *client, const recoup_start *start, rc_trace *trace,
                            const recoup_plan *plan, int64_t peak_bytes) {
    int64_t offloaded_bytes = 0;
    RC_TRY(find_offloaded_floor(&trace->profile, &offloaded_bytes));
    note_shortfall(client, start, peak_bytes);
    recoup_shortfall *shortfall = &client->shortfall;
    shortfall->offloaded_floor_bytes =
        recoup_budget_floor_bytes(client->budget.kind, start, offloaded_bytes);
    if (plan->peak_call != RECOUP_NONE) {
        const rc_call *call = &trace->profile.calls.at[plan->peak_call];
        if (call->client == client->id) shortfall->block = call->measured.block;
        shortfall->in_backward = plan->peak_in_backward;
    }
    return rc_fail(RECOUP_OVER_BUDGET, "a budget of %lld bytes is below the floor of %lld bytes",
                   (long long)shortfall->budget_bytes, (long long)shortfall->floor_bytes);
}

static recoup_status judge(recoup_client *client, const recoup_start *start, rc_trace *trace,
                           const recoup_plan *plan) {
    int64_t peak_bytes = plan->fits ? 0 : plan->peak_bytes - trace->doubt_bytes;
    /* A step that has run in less disproves the planner's floor. */
    peak_bytes = RC_MAX(RC_MIN(peak_bytes, trace->peak_bytes), client->first_peak_bytes);
    int64_t room_bytes = rc_budget_room_bytes(client->budget, start);
    client->budget_is_met = peak_bytes + start->reserve_bytes <= room_bytes;
    if (peak_bytes <= room_bytes) return RECOUP_OK;
    if (client->may_shrink && start->input_bytes < client->finished_input_bytes) {
        client->first_peak_bytes = 0;
        return RECOUP_OK;
    }
    client->may_shrink = true;
    return refuse(client, start, trace, plan, peak_bytes);
}

recoup_status rc_admit(recoup_client *client, const recoup_start *start) {
    recoup_ledger *ledger = client->ledger;
    recoup_budget budget = client->budget;
    bool is_stated = budget.kind == RECOUP_BUDGET_EXTRA || budget.kind == RECOUP_BUDGET_TOTAL;
    if (client->budget_is_met || !is_stated || client->policy.kind != RECOUP_POLICY_AUTO)
        return RECOUP_OK;
    rc_trace *trace = rc_traces_latest(&ledger->traces, client->id);
    if (!trace) return RECOUP_OK;
    recoup_start as_traced = *start;
    /* The gradients that are held now are already part of that step. */
    if (start->accumulating && !trace->profile.calls.at[0].accumulating)
        as_traced.held_bytes = trace->held_bytes;
    rc_links links = {0};
    rc_plan *plan = NULL;
    rc_request_for(ledger, &trace->profile, &links);
    links.request.limit_bytes = recoup_budget_limit_bytes(budget, &as_traced);
    recoup_status status = rc_request_plan(ledger, &trace->profile, &links, &plan);
    if (status == RECOUP_OK) status = judge(client, &as_traced, trace, &plan->shown);
    if (status == RECOUP_OK && ledger->step.phase == RC_BETWEEN_STEPS) {
        rc_plan_drop_points(plan);
        /* The step that begins will want the same plan. */
        rc_trace_set_plan(trace, plan, &links.request, rc_today(ledger));
    } else {
        rc_plan_free(plan);
    }
    rc_links_clear(&links);
    return status;
}

void rc_review_peak(recoup_client *client) {
    const rc_step_state *step = &client->ledger->step;
    recoup_budget budget = client->budget;
    const recoup_start *start = &client->start;
    int64_t peak_bytes = step->meter.least_bytes;
    client->may_shrink = false;
    client->finished_input_bytes = start->input_bytes;
    if (client->policy.kind != RECOUP_POLICY_AUTO || budget.kind == RECOUP_BUDGET_MIN) return;
    int64_t excess_bytes = peak_bytes - rc_budget_room_bytes(budget, start);
    client->stats.steps_over_budget += excess_bytes > 0;
    if (budget.kind != RECOUP_BUDGET_AUTO && !client->budget_is_met) {
        if (step->is_guarded && (excess_bytes > 0 || client->stats.steps == 1))
            client->first_peak_bytes = peak_bytes;
        if (step->is_guarded) return; /* if it went over, the next step is refused */
    }
    if (excess_bytes <= 0) return;
    /* Expected optimizer state is counted now, so that its arrival causes no second warning. */
    excess_bytes += start->reserve_bytes;
    double worse_bytes = RC_WORSE_SHARE * (double)rc_budget_bytes(budget, start);
    if (client->worst_excess_bytes &&
        (double)(excess_bytes - client->worst_excess_bytes) < worse_bytes)
        return;
    client->worst_excess_bytes = excess_bytes;
    note_shortfall(client, start, peak_bytes);
    client->shortfall.peak_bytes = client->shortfall.held_bytes + peak_bytes;
    client->is_over_budget_due = true;
}
