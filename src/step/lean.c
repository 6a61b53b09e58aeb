#include "step/lean.h"

#include "budget/limit.h"
#include "history/match.h"
#include "plan/frontier.h"

/* Peaks within this ratio count as equal, and the faster option is taken. */
#define EQUAL_PEAKS 1.005

/* A block that was discovered during training has no known position in the model. This many calls
 * are assumed to follow it. */
enum { CALLS_AFTER_ADDED_BLOCK = 32 };

recoup_status rc_lean_entry(recoup_tape *call) {
    const rc_step_state *step = &call->ledger->step;
    for (size_t i = step->calls.count; i-- > 0;) {
        const recoup_tape *earlier = step->calls.at[i];
        const rc_guide *lean = &earlier->lean;
        if (!lean->program || earlier->client != call->client ||
            earlier->info.rule != call->info.rule || !rc_same_input(&earlier->info, &call->info))
            continue;
        /* A block that must first agree with other ranks cannot count on a re-run. */
        if (lean->rerun && (earlier->tape.graph.flags & RECOUP_COMMUNICATES)) break;
        call->tape.holding = RC_HOLDS_LEAN_GUIDE;
        return rc_guide_set(&call->tape.guide, lean->program, lean->fates, lean->rerun);
    }
    return RECOUP_OK;
}

recoup_status rc_decide_rerun(recoup_tape *call, bool wish) {
    rc_tape *tape = &call->tape;
    rc_block *block = rc_block_of(call);
    const recoup_host *host = &call->ledger->device.host;
    uint32_t both = RECOUP_RERUNNABLE | RECOUP_COMMUNICATES;
    if ((tape->graph.flags & both) == both && rc_rule_recomputes(tape->rule)) {
        if (block->vote == RC_VOTE_OPEN) {
            bool agreed = host->agree ? host->agree(tape->host_call, wish) : wish;
            block->vote = agreed ? RC_VOTE_ALWAYS_RERUN : RC_VOTE_NEVER_RERUN;
            call->ledger->programs.changes++;
        }
        wish = block->vote == RC_VOTE_ALWAYS_RERUN;
    }
    if (wish && !tape->may_rerun)
        return rc_fail(RECOUP_LOST, "other ranks re-run this block, but its arguments are gone");
    tape->rerun |= wish;
    return RECOUP_OK;
}

void rc_take_trim(rc_tape *tape, const uint8_t *fates) {
    for (recoup_id id = 0; id < tape->graph.value_count; id++)
        tape->cells.at[id].is_remade_each_use = fates[id] == RECOUP_RECOMPUTE_EACH;
}

uint8_t *rc_intended_fates(const rc_tape *tape) {
    uint8_t *fates = rc_tape_fates(tape);
    for (recoup_id id = 0; fates && id < tape->graph.value_count; id++)
        if (tape->cells.at[id].is_offloaded_later && rc_is_worth_moving(&tape->graph.values[id]))
            fates[id] = RECOUP_OFFLOAD;
    return fates;
}

typedef struct pick {
    const rc_option *option;
    double peak_bytes; /* if all remaining blocks were like this one */
} pick;

static double projected_bytes(const rc_option *option, int64_t remaining) {
    return ((double)(remaining - 1) * (double)option->bytes.kept_bytes) +
           (double)RC_MAX(option->forward_peak_bytes, option->backward_peak_bytes);
}

static pick leanest(const rc_options *options, int64_t remaining, int64_t tier_bytes, bool rerun) {
    pick best = {NULL, 1e300};
    for (int pass = 0; pass < 2; pass++)
        for (size_t i = 0; i < options->count; i++) {
            const rc_option *option = &options->at[i];
            if (option->rerun != rerun || option->tier_bytes > tier_bytes) continue;
            double peak_bytes = projected_bytes(option, remaining);
            if (pass == 0 && peak_bytes < best.peak_bytes) best = (pick){option, peak_bytes};
            if (pass == 1 && best.option && peak_bytes <= best.peak_bytes * EQUAL_PEAKS &&
                option->replay_seconds < best.option->replay_seconds)
                best.option = option;
        }
    return best;
}

int64_t rc_remaining_calls(const recoup_tape *call) {
    if (rc_block_of(call)->was_added) return CALLS_AFTER_ADDED_BLOCK;
    return (int64_t)call->client->blocks.count - call->info.measured.block;
}

static recoup_status choose_for_budget(recoup_tape *call) {
    const recoup_client *client = call->client;
    const rc_tape *tape = &call->tape;
    rc_program *program = call->info.program;
    int64_t remaining = rc_remaining_calls(call);
    int64_t tier_bytes = rc_tiers_free_bytes(&client->tiers) / remaining;
    const rc_options *options = NULL;
    RC_TRY(
        rc_program_options(program, RC_TRIMMED | (tier_bytes > 0 ? RC_OFFLOADING : 0), &options));
    int64_t limit_bytes = rc_budget_aim_bytes(client->budget, &client->start);
    double room_bytes = (double)(limit_bytes - call->entry_level_bytes - tape->meter->held_bytes) /
                        RC_PROJECTION_CAUTION;
    pick replayed = leanest(options, remaining, 0, false);
    if (replayed.peak_bytes > room_bytes / 2)
        replayed = leanest(options, remaining, tier_bytes, false);
    pick rerun = leanest(options, remaining, tier_bytes, true);
    uint32_t flags = tape->graph.flags;
    /* With no stated limit to meet, repeating collectives is not worth it. */
    bool is_pressed = limit_bytes ? replayed.peak_bytes > room_bytes
                                  : !(flags & RECOUP_COMMUNICATES) || (flags & RECOUP_COMPILED);
    RC_TRY(rc_decide_rerun(
        call, rerun.option && is_pressed && tape->may_rerun &&
                  rc_rerun_pays((int64_t)rerun.peak_bytes, (int64_t)replayed.peak_bytes)));
    /* A re-run holds all that the call saves at once. Where that cannot fit, shedding must not
     * switch to a re-run just to free the few bytes that replays need. */
    if (limit_bytes && rerun.option && rerun.peak_bytes > replayed.peak_bytes &&
        call->entry_level_bytes + rerun.option->backward_peak_bytes > limit_bytes)
        call->tape.can_rerun_later = false;
    const rc_option *chosen = tape->rerun && rerun.option ? rerun.option : replayed.option;
    return chosen ? rc_guide_set(&call->lean, program, chosen->fates, chosen->rerun) : RECOUP_OK;
}

static recoup_status trim(rc_tape *tape, rc_player *player, rc_options *options) {
    if (tape->rerun || (tape->guide.program && !tape->has_strayed)) return RECOUP_OK;
    uint8_t *fates = rc_intended_fates(tape);
    recoup_status status = fates ? rc_frontier_trim(player, fates, options) : rc_no_memory();
    if (status == RECOUP_OK) rc_take_trim(tape, options->at[options->count - 1].fates);
    rc_free(fates);
    return status;
}

static recoup_status follow_rule(recoup_tape *call, rc_player *player, rc_options *options) {
    RC_TRY(rc_rule_option(call->tape.rule, RC_VOTE_OPEN, false, false, player, options));
    return rc_decide_rerun(call, options->at[0].rerun && call->tape.may_rerun);
}

recoup_status rc_lean_exit(recoup_tape *call) {
    rc_tape *tape = &call->tape;
    if (!tape->is_measured || !rc_rule_recomputes(tape->rule))
        return rc_decide_rerun(call, tape->rerun);
    bool has_budget = tape->rule == RC_RULE_PLANNED;
    if (has_budget) RC_TRY(choose_for_budget(call));
    rc_player player;
    rc_options options = {0};
    RC_TRY(rc_player_init(&player, &call->info.program->graph));
    recoup_status status =
        has_budget ? trim(tape, &player, &options) : follow_rule(call, &player, &options);
    rc_options_clear(&options);
    rc_player_clear(&player);
    return status;
}
