#include "step/need.h"

#include "budget/limit.h"
#include "history/match.h"
#include "plan/frontier.h"
#include "step/lean.h"

const recoup_tape *rc_latest_like(const recoup_tape *call) {
    const rc_step_state *step = &call->ledger->step;
    uint64_t structure = rc_block_of(call)->structure;
    for (size_t i = RC_MIN(call->number, step->calls.count); i-- > 0;) {
        const recoup_tape *earlier = step->calls.at[i];
        /* Blocks of one class may still do different things. */
        if (earlier->client == call->client && earlier->info.key == call->info.key &&
            earlier->info.program && earlier->tape.phase != RC_RETIRED &&
            (!structure || rc_block_of(earlier)->structure == structure))
            return earlier;
    }
    return NULL;
}

static const rc_forward_need unknown = {RC_UNKNOWN_BYTES, RC_UNKNOWN_BYTES, RC_UNKNOWN_BYTES};

/* The peak of forward, if the values for which `held` is set are held to its end. */
static int64_t forward_peak_bytes(const recoup_graph *graph, const bool *held) {
    int64_t *added_at = NULL;
    if (!RC_NEW(added_at, graph->op_count + 1)) return RC_UNKNOWN_BYTES;
    for (recoup_id id = 0; id < graph->value_count; id++)
        if (held[id]) added_at[graph->values[id].dies_at] += rc_own_bytes(&graph->values[id]);
    int64_t held_bytes = 0;
    int64_t peak_bytes = 0;
    for (recoup_id id = 0; id < graph->op_count; id++) {
        held_bytes += added_at[id];
        peak_bytes = RC_MAX(peak_bytes, held_bytes + graph->ops[id].peak_bytes);
    }
    rc_free(added_at);
    return peak_bytes;
}

/* `fates` may be NULL, for a call that keeps all that it saves. */
static rc_forward_need need_of(const rc_program *program, const uint8_t *fates, double growth) {
    const recoup_graph *graph = &program->graph;
    rc_forward_need need = unknown;
    bool *held = NULL;
    if (!RC_NEW(held, graph->value_count)) return need;
    for (recoup_id id = 0; id < graph->value_count; id++)
        held[id] =
            graph->values[id].maker == RECOUP_NONE && !(fates && fates[id] == RECOUP_OFFLOAD);
    double lean_bytes = growth * (double)forward_peak_bytes(graph, held);
    for (recoup_id id = 0; fates && id < graph->value_count; id++)
        held[id] |= fates[id] == RECOUP_KEEP;
    for (recoup_id save = 0; !fates && save < graph->save_count; save++)
        held[graph->saves[save].value] = true;
    double bytes = growth * (double)forward_peak_bytes(graph, held);
    rc_free(held);
    return (rc_forward_need){(int64_t)RC_MIN(bytes, (double)need.bytes),
                             (int64_t)RC_MIN(lean_bytes, (double)need.bytes), 0};
}

/* The largest factor by which an argument has grown; 0 if the arguments cannot be compared. */
static double growth_of_arguments(const recoup_graph *graph, const recoup_graph *earlier) {
    double growth = 0;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        if (!(graph->values[id].flags & RECOUP_ARGUMENT)) continue;
        if (id >= earlier->value_count || !(earlier->values[id].flags & RECOUP_ARGUMENT)) return 0;
        growth = RC_MAX(growth,
                        (double)graph->values[id].bytes / (double)(earlier->values[id].bytes + 1));
    }
    return growth;
}

/* What a block has run before: on the same input, and on the nearest larger and smaller ones. */
typedef struct precedents {
    const rc_program *same, *larger, *smaller;
    double shrinkage, growth; /* this call's size over that of `larger`, and of `smaller` */
} precedents;

static void consider(const recoup_tape *call, const rc_call *seen, precedents *found) {
    if (!seen->program || !rc_same_block(seen, &call->info)) return;
    if (seen->key == call->info.key) found->same = seen->program;
    double growth = growth_of_arguments(&call->tape.graph, &seen->program->graph);
    if (growth <= 1 && growth > found->shrinkage) {
        found->larger = seen->program;
        found->shrinkage = growth;
    } else if (growth > 1 && (!found->smaller || growth < found->growth)) {
        found->smaller = seen->program;
        found->growth = growth;
    }
}

static precedents find_precedents(const recoup_tape *call) {
    const recoup_ledger *ledger = call->ledger;
    precedents found = {0};
    for (size_t i = 0; i < call->number; i++)
        consider(call, &ledger->step.calls.at[i]->info, &found);
    for (size_t t = 0; t < ledger->traces.count && !found.same; t++) {
        const recoup_profile *profile = &ledger->traces.at[t]->profile;
        for (size_t i = 0; i < profile->calls.count; i++)
            consider(call, &profile->calls.at[i], &found);
    }
    return found;
}

rc_forward_need rc_need_in_forward(const recoup_tape *call) {
    const rc_guide *guide = &call->tape.guide;
    if (guide->program)
        return need_of(guide->program, guide->rerun ? NULL : guide->fates, call->expected_scale);
    const recoup_tape *like = rc_latest_like(call);
    if (like) return need_of(like->info.program, NULL, like->info.scale);
    precedents found = find_precedents(call);
    if (found.same) return need_of(found.same, NULL, 1);
    rc_forward_need need = unknown;
    if (found.larger) need = need_of(found.larger, NULL, 1);
    if (!found.smaller) return need;
    rc_forward_need grown = need_of(found.smaller, NULL, found.growth);
    /* At worst the need grows quadratically, as attention's scores do if a kernel writes them
     * out. */
    grown.worst_bytes =
        (int64_t)RC_MIN(found.growth * (double)grown.lean_bytes, (double)need.lean_bytes);
    return grown.bytes < need.bytes ? grown : need;
}

/* The call's fates, in terms of its program. The caller frees them. */
static uint8_t *fates_of(const recoup_tape *call, const rc_player *player) {
    if (!call->tape.is_untaped) return rc_intended_fates(&call->tape);
    return rc_duplicate(player->is_saved, player->graph->value_count, 1); /* 1 is RECOUP_KEEP */
}

static int64_t backward_bytes(const recoup_tape *call, const rc_option *option) {
    const rc_program *program = call->info.program;
    double caution = program->backward || program->borrowed ? 1 : RC_UNSEEN_BACKWARD_CAUTION;
    int64_t bytes = rc_scaled(&call->info, RC_MAX(option->backward_peak_bytes, 0)) -
                    RC_MIN(option->bytes.kept_bytes, call->tape.held_bytes + call->hosts_bytes);
    return (int64_t)(caution * (double)bytes) + call->client->backward_excess_bytes;
}

/* Simulates the call with its present fates and, if `trims`, with more and more values recomputed
 * for each use. */
static recoup_status play(recoup_tape *call, bool trims, rc_options *options) {
    recoup_ledger *ledger = call->ledger;
    rc_program *program = call->info.program;
    RC_TRY(rc_programs_borrow_backward(&ledger->programs, program, &ledger->device.traits));
    rc_player player;
    RC_TRY(rc_player_init(&player, &program->graph));
    uint8_t *fates = fates_of(call, &player);
    recoup_status status = RECOUP_NO_MEMORY;
    if (fates)
        status = trims ? rc_frontier_trim(&player, fates, options)
                       : rc_options_add(options, &player, fates, call->tape.rerun);
    rc_free(fates);
    rc_player_clear(&player);
    return status;
}

int64_t rc_need_in_backward(recoup_tape *call) {
    rc_options options = {0};
    bool is_known = call->info.program && play(call, false, &options) == RECOUP_OK;
    int64_t bytes = is_known ? backward_bytes(call, &options.at[0]) : RC_UNKNOWN_BYTES;
    rc_options_clear(&options);
    return bytes;
}

void rc_need_trim_to(recoup_tape *call, int64_t room_bytes) {
    if (!call->info.program || call->tape.is_untaped || call->tape.rerun) return;
    rc_options options = {0};
    if (play(call, true, &options) == RECOUP_OK) {
        size_t i = 0;
        while (i + 1 < options.count && backward_bytes(call, &options.at[i]) > room_bytes) i++;
        rc_take_trim(&call->tape, options.at[i].fates);
        rc_walk_clear(&call->tape.walk);
    }
    rc_options_clear(&options);
}
