#include "plan/policy.h"

#include <string.h>

#include "base/error.h"
#include "graph/graph.h"
#include "plan/cut.h"

recoup_status rc_policy_check(const recoup_policy *policy) {
    if ((unsigned)policy->kind > RECOUP_POLICY_FULL_OFFLOAD)
        return rc_fail(RECOUP_INVALID, "there is no policy %d", (int)policy->kind);
    if (!(policy->share >= 0 && policy->share <= 1))
        return rc_fail(RECOUP_INVALID, "share must be from 0 to 1, not %g", policy->share);
    if (policy->kind == RECOUP_POLICY_BLOCK_SKIP && policy->n_layer < 1)
        return rc_fail(RECOUP_INVALID, "n_layer must be at least 1, not %d", policy->n_layer);
    return RECOUP_OK;
}

static bool is_in_share(double share, int32_t block) {
    double threshold = 0.5;
    bool chosen = false;
    for (int32_t count = 1; count <= block + 1; count++) {
        chosen = count * share >= threshold;
        if (chosen) threshold += 1;
    }
    return chosen;
}

rc_rule rc_policy_rule(const recoup_policy *policy, int32_t block, int32_t index) {
    switch (policy->kind) {
    case RECOUP_POLICY_AUTO:
        return RC_RULE_PLANNED;
    case RECOUP_POLICY_FULL:
        return RC_RULE_RECOMPUTE;
    case RECOUP_POLICY_OPS:
        return RC_RULE_OPS;
    case RECOUP_POLICY_BLOCK_SKIP:
        return index % policy->n_layer ? RC_RULE_KEEP : RC_RULE_RECOMPUTE;
    case RECOUP_POLICY_FRACTION:
        return is_in_share(policy->share, block) ? RC_RULE_RECOMPUTE : RC_RULE_KEEP;
    case RECOUP_POLICY_OFFLOAD:
        return is_in_share(policy->share, block) ? RC_RULE_OFFLOAD : RC_RULE_KEEP;
    case RECOUP_POLICY_FULL_OFFLOAD:
        return is_in_share(policy->share, block) ? RC_RULE_RECOMPUTE_OFFLOAD : RC_RULE_KEEP;
    default:
        return RC_RULE_KEEP;
    }
}

bool rc_rule_holds_outputs(rc_rule rule, int32_t kind, int32_t *matmuls) {
    if (rule != RC_RULE_OPS) return !rc_rule_recomputes(rule);
    if (kind == RECOUP_OP_MATMUL) return ++*matmuls % 2 == 1;
    return kind == RECOUP_OP_ATTENTION || kind == RECOUP_OP_REDUCE_SCATTER;
}

static void hold_outputs(rc_rule rule, const recoup_graph *graph, uint8_t *fates) {
    int32_t matmuls = 0;
    for (recoup_id id = 0; id < graph->op_count; id++) {
        const recoup_op *op = &graph->ops[id];
        if (!rc_rule_holds_outputs(rule, op->kind, &matmuls)) continue;
        for (int32_t i = 0; i < op->output_count; i++) {
            recoup_id output = rc_op_outputs(graph, op)[i];
            if (rc_may_hold(&graph->values[output])) fates[output] = RECOUP_KEEP;
        }
    }
}

static int64_t held_bytes(const recoup_graph *graph, const uint8_t *fates) {
    int64_t bytes = 0;
    for (recoup_id id = 0; id < graph->value_count; id++)
        if (rc_is_held(fates[id])) bytes += rc_own_bytes(&graph->values[id]);
    return bytes;
}

static bool chooses_rerun(rc_rule rule, rc_rerun_vote vote, const recoup_graph *graph,
                          const uint8_t *fates) {
    if (!(graph->flags & RECOUP_RERUNNABLE) || vote == RC_VOTE_NEVER_RERUN) return false;
    if (vote == RC_VOTE_ALWAYS_RERUN) return true;
    if (!rc_rule_recomputes(rule)) return false;
    if (graph->flags & RECOUP_COMPILED) return true;
    if (rule == RC_RULE_OPS || (graph->flags & RECOUP_COMMUNICATES)) return false;
    int64_t argument_bytes = 0;
    for (recoup_id id = 0; id < graph->value_count; id++)
        if (graph->values[id].flags & RECOUP_ARGUMENT)
            argument_bytes += rc_own_bytes(&graph->values[id]);
    return rc_rerun_pays(argument_bytes, held_bytes(graph, fates));
}

recoup_status rc_rule_option(rc_rule rule, rc_rerun_vote vote, bool prefers_rerun, bool can_offload,
                             rc_player *player, rc_options *options) {
    const recoup_graph *graph = player->graph;
    uint8_t *fates = rc_calloc(graph->value_count, 1);
    if (!fates) return rc_no_memory();
    hold_outputs(rule, graph, fates);
    rc_player_complete(player, fates, false);
    bool rerun = (prefers_rerun && rc_rule_recomputes(rule) && rule != RC_RULE_OPS) ||
                 chooses_rerun(rule, vote, graph, fates);
    if (rerun) {
        memset(fates, RECOUP_RECOMPUTE, graph->value_count);
        hold_outputs(rule, graph, fates);
        rc_player_complete(player, fates, true);
    }
    for (recoup_id id = 0; can_offload && rc_rule_offloads(rule) && id < graph->value_count; id++)
        if (fates[id] == RECOUP_KEEP && rc_is_worth_moving(&graph->values[id]))
            fates[id] = RECOUP_OFFLOAD;
    recoup_status status = rc_options_add(options, player, fates, rerun);
    rc_free(fates);
    return status;
}
