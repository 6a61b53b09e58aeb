/* Makes ledgers and clients, and answers questions about them. */
#include "budget/limit.h"
#include "step/learn.h"
#include "step/request.h"
#include "step/step.h"

recoup_status recoup_ledger_new(const recoup_host *host, const recoup_device *device,
                                recoup_ledger **ledger) {
    if (!host || !device || !ledger) return rc_fail(RECOUP_INVALID, "an argument is NULL");
    recoup_ledger *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->references = 1;
    made->alarm_bytes = INT64_MAX;
    made->laps.end = RC_NO_MARK;
    recoup_status status = rc_device_init(&made->device, host, device);
    if (status == RECOUP_OK)
        *ledger = made;
    else
        rc_free(made);
    return status;
}

recoup_stats recoup_ledger_stats(const recoup_ledger *ledger) { return ledger->stats; }

static recoup_status check_block_count(int64_t count) {
    if (count >= 0 && count <= RC_MAX_CALLS) return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "a model must have 0 to %d blocks, not %lld", RC_MAX_CALLS,
                   (long long)count);
}

static recoup_status add_block(recoup_client *client, bool was_added) {
    size_t count = client->blocks.count + 1;
    rc_block *block = NULL;
    if (!RC_RESERVE(client->blocks, count) || !RC_RESERVE(client->block_bytes, count) ||
        !RC_NEW(block, 1))
        return rc_no_memory();
    block->was_added = was_added;
    client->blocks.at[count - 1] = block;
    client->blocks.count = client->block_bytes.count = count;
    return RECOUP_OK;
}

recoup_status recoup_client_add_block(recoup_client *client) {
    RC_TRY(check_block_count((int64_t)client->blocks.count + 1));
    return add_block(client, true);
}

recoup_status recoup_client_new(recoup_ledger *ledger, const recoup_settings *settings,
                                recoup_client **client) {
    if (!ledger || !settings || !client) return rc_fail(RECOUP_INVALID, "an argument is NULL");
    RC_TRY(rc_policy_check(&settings->policy));
    RC_TRY(rc_budget_check(settings->budget));
    RC_TRY(check_block_count(settings->block_count));
    recoup_client *made = NULL;
    if (!RC_RESERVE(ledger->clients, ledger->clients.count + 1) || !RC_NEW(made, 1))
        return rc_no_memory();
    ledger->references++;
    *made = (recoup_client){.references = 1,
                            .ledger = ledger,
                            .id = ++ledger->clients_made,
                            .policy = settings->policy,
                            .budget = settings->budget};
    rc_tiers_init(&made->tiers, settings->tiers);
    recoup_status status = RECOUP_OK;
    for (int32_t i = 0; i < settings->block_count && status == RECOUP_OK; i++)
        status = add_block(made, false);
    if (status == RECOUP_OK)
        *client = ledger->clients.at[ledger->clients.count++] = made;
    else
        rc_client_release(made);
    return status;
}

void recoup_client_free(recoup_client *client) {
    if (!client) return;
    recoup_ledger *ledger = client->ledger;
    if (client->joined == ledger->step.number) rc_step_abandon(ledger);
    rc_trace **followed = &ledger->step.forecast.trace;
    if (*followed && rc_trace_involves(*followed, client->id)) *followed = NULL;
    rc_traces_forget(&ledger->traces, client->id);
    rc_programs_prune(&ledger->programs);
    for (size_t i = 0; i < ledger->clients.count; i++)
        if (ledger->clients.at[i] == client)
            ledger->clients.at[i] = ledger->clients.at[--ledger->clients.count];
    rc_client_release(client);
}

bool recoup_client_budget_is_met(const recoup_client *client) { return client->budget_is_met; }

recoup_status recoup_client_set_budget(recoup_client *client, recoup_budget budget) {
    RC_TRY(rc_budget_check(budget));
    client->budget = budget;
    client->budget_is_met = false;
    client->may_shrink = true;
    client->first_peak_bytes = client->worst_excess_bytes = 0;
    client->ledger->programs.changes++;
    return RECOUP_OK;
}

recoup_notice recoup_client_notice(recoup_client *client) {
    if (client->tiers.has_failed && !client->was_told_of_tier) {
        client->was_told_of_tier = true;
        rc_note_error("%s", client->tiers.failure);
        return RECOUP_NOTICE_TIER_FAILED;
    }
    bool is_due = client->is_over_budget_due;
    client->is_over_budget_due = false;
    return is_due ? RECOUP_NOTICE_OVER_BUDGET : RECOUP_NOTICE_NONE;
}

recoup_stats recoup_client_stats(const recoup_client *client) {
    recoup_stats stats = client->stats;
    stats.blocks = client->block_bytes.at;
    return stats;
}

recoup_shortfall recoup_client_shortfall(const recoup_client *client) { return client->shortfall; }

recoup_status recoup_client_profile(const recoup_client *client, recoup_profile **profile) {
    rc_trace *trace = rc_traces_latest(&client->ledger->traces, client->id);
    if (!trace) return rc_fail(RECOUP_INVALID, "there is no profile before a step has finished");
    rc_learn_times(client->ledger);
    rc_request_weigh(client->ledger, &trace->profile);
    return rc_profile_export(&trace->profile, profile);
}

bool recoup_profile_call_is_of(const recoup_profile *profile, size_t call,
                               const recoup_client *client) {
    return call < profile->calls.count && profile->calls.at[call].client == client->id;
}
