#include "step/request.h"

#include "budget/limit.h"
#include "plan/search.h"

void rc_links_clear(rc_links *links) {
    for (size_t i = 0; i < links->request.link_count; i++) recoup_tier_free(links->tiers[i]);
    *links = (rc_links){0};
}

static unsigned link_bit(rc_links *links, recoup_tier *tier, bool is_mid_step) {
    recoup_request *request = &links->request;
    size_t index = 0;
    while (index < request->link_count && links->tiers[index] != tier) index++;
    if (index == RECOUP_MAX_TIERS) return 0;
    if (index == request->link_count) {
        recoup_tier_info info = recoup_tier_describe(tier);
        /* Before a step, what is in use belongs to graphs that are still alive. */
        if (!is_mid_step)
            info.link.capacity_bytes -= RC_MIN(info.used_bytes, info.link.capacity_bytes);
        links->tiers[request->link_count] = rc_tier_retain(tier);
        request->links[request->link_count++] = info.link;
    }
    return 1U << index;
}

void rc_request_weigh(const recoup_ledger *ledger, recoup_profile *profile) {
    for (size_t i = 0; i < profile->calls.count; i++) {
        rc_call *call = &profile->calls.at[i];
        const recoup_client *client = rc_client_find(ledger, call->client);
        call->measured.weight_bytes =
            client ? client->blocks.at[call->measured.block]->weight_bytes : 0;
    }
}

void rc_request_for(const recoup_ledger *ledger, recoup_profile *profile, rc_links *links) {
    rc_request_weigh(ledger, profile);
    links->request.frugal = true;
    for (size_t i = 0; i < profile->calls.count; i++) {
        rc_call *call = &profile->calls.at[i];
        const recoup_client *client = rc_client_find(ledger, call->client);
        call->tiers = 0;
        if (!client) continue;
        links->request.frugal &= client->budget.kind == RECOUP_BUDGET_AUTO;
        call->rule = rc_policy_rule(&client->policy, call->measured.block, call->measured.index);
        call->vote = client->blocks.at[call->measured.block]->vote;
        call->can_checkpoint = client->blocks.at[call->measured.block]->can_checkpoint;
        for (size_t index = 0; index < RECOUP_MAX_TIERS; index++) {
            recoup_tier *tier = rc_tiers_usable(&client->tiers, index);
            if (tier) call->tiers |= link_bit(links, tier, ledger->step.calls.count > 0);
        }
    }
}

int32_t rc_request_home(const recoup_client *client, const rc_links *links,
                        recoup_request *request) {
    const recoup_tier *tier =
        client->weights.are_pinned ? rc_tiers_usable(&client->tiers, 0) : NULL;
    for (size_t i = 0; tier && i < links->request.link_count; i++)
        if (links->tiers[i] == tier) return (int32_t)i;
    if (request->link_count == RECOUP_MAX_TIERS) return RECOUP_NONE;
    request->links[request->link_count] = client->weights.link;
    return (int32_t)request->link_count++;
}

recoup_status rc_request_plan(const recoup_ledger *ledger, const recoup_profile *profile,
                              const rc_links *links, rc_plan **plan) {
    recoup_request request = links->request;
    rc_placement placement = {0};
    if (!RC_NEW(placement.homes, profile->calls.count)) return rc_no_memory();
    /* All models on a device fetch through the same slots, so the first model's link stands for
     * all. */
    int32_t home = RECOUP_NONE;
    for (size_t i = 0; i < profile->calls.count; i++) {
        const rc_call *call = &profile->calls.at[i];
        const recoup_client *client = rc_client_find(ledger, call->client);
        bool is_streamed = client && client->blocks.at[call->measured.block]->is_streamed;
        if (is_streamed && home == RECOUP_NONE) home = rc_request_home(client, links, &request);
        placement.homes[i] = is_streamed ? home : RECOUP_NONE;
        if (is_streamed) placement.slots = RC_MAX(placement.slots, client->weights.slots);
    }
    recoup_status status =
        rc_search(profile, &request, home == RECOUP_NONE ? NULL : &placement, plan);
    rc_free(placement.homes);
    return status;
}

static int64_t limit_of(const recoup_client *client, const recoup_client *leader) {
    recoup_start start = client->start;
    recoup_budget_kind kind = client->budget.kind;
    if (client->joined != leader->joined && kind != RECOUP_BUDGET_EXTRA &&
        leader->budget.kind >= kind) {
        start.held_bytes = leader->start.held_bytes;
        if (kind == RECOUP_BUDGET_AUTO) start.free_bytes = leader->start.free_bytes;
    }
    return rc_budget_aim_bytes(client->budget, &start);
}

int64_t rc_request_limit_bytes(const recoup_client *leader, const recoup_profile *profile) {
    int64_t limit_bytes = INT64_MAX;
    for (size_t i = 0; i < profile->calls.count; i++) {
        const rc_call *call = &profile->calls.at[i];
        const recoup_client *client = rc_client_find(leader->ledger, call->client);
        if (client && call->rule == RC_RULE_PLANNED)
            limit_bytes = RC_MIN(limit_bytes, limit_of(client, leader));
    }
    return limit_bytes == INT64_MAX ? 0 : limit_bytes;
}
