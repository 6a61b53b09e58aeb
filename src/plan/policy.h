/* The fixed policies: which rule each block follows, and what a rule does with each value. */
#ifndef RC_POLICY_H
#define RC_POLICY_H

#include "plan/option.h"

typedef enum rc_rule {
    RC_RULE_PLANNED,
    RC_RULE_KEEP,
    RC_RULE_RECOMPUTE,
    RC_RULE_OPS,
    RC_RULE_OFFLOAD,
    RC_RULE_RECOMPUTE_OFFLOAD,
} rc_rule;

/* Ranks must all re-run a block that communicates, or none may. */
typedef enum rc_rerun_vote {
    RC_VOTE_OPEN,
    RC_VOTE_NEVER_RERUN,
    RC_VOTE_ALWAYS_RERUN
} rc_rerun_vote;

recoup_status rc_policy_check(const recoup_policy *policy);

/* `block` counts over the model from 0, `index` over the block's own list. */
rc_rule rc_policy_rule(const recoup_policy *policy, int32_t block, int32_t index);

static inline bool rc_rule_recomputes(rc_rule rule) {
    return rule != RC_RULE_KEEP && rule != RC_RULE_OFFLOAD;
}

static inline bool rc_rule_offloads(rc_rule rule) {
    return rule == RC_RULE_OFFLOAD || rule == RC_RULE_RECOMPUTE_OFFLOAD;
}

/* Whether the rule holds the outputs of an operation. Call it for each operation, in order, with
 * `*matmuls` starting at 0. */
bool rc_rule_holds_outputs(rc_rule rule, int32_t kind, int32_t *matmuls);

/* Appends the one option that a fixed rule leaves. With `prefers_rerun`, a rule that holds only a
 * block's arguments re-runs the block. */
recoup_status rc_rule_option(rc_rule rule, rc_rerun_vote vote, bool prefers_rerun, bool can_offload,
                             rc_player *player, rc_options *options);

/* Whether holding `rerun_bytes` instead of `replay_bytes` is worth running Python again. */
static inline bool rc_rerun_pays(int64_t rerun_bytes, int64_t replay_bytes) {
    return (double)rerun_bytes < 0.92 * (double)replay_bytes;
}

#endif
