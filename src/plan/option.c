#include "plan/option.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "graph/graph.h"

static void note_peak(rc_player *player, int64_t bytes) {
    player->bytes_at[player->point] = RC_MAX(player->bytes_at[player->point], bytes);
    if (bytes <= player->option->backward_peak_bytes) return;
    player->option->backward_peak_bytes = bytes;
    player->peak_at = player->point;
    if (!player->idle_at_peak || bytes < player->least_peak_bytes) return;
    for (recoup_id id = 0; id < player->graph->value_count; id++) {
        const rc_slot *slot = &player->walk.slots[id];
        player->idle_at_peak[id] = slot->resident && !slot->kept && !slot->stored && !slot->pins;
    }
}

/* A re-run's peak: forward with all saved values held. The arguments are counted elsewhere. */
static int64_t rerun_peak_bytes(const rc_player *player, const rc_walk_op *run) {
    const recoup_graph *graph = player->graph;
    int64_t *dying_bytes = player->dying_bytes;
    memset(dying_bytes, 0, (graph->op_count + 1) * sizeof *dying_bytes);
    for (int32_t i = 0; i < run->output_count; i++) {
        const recoup_value *output = &graph->values[run->outputs[i]];
        dying_bytes[RC_MIN(output->dies_at, graph->op_count)] += output->bytes;
    }
    int64_t peak_bytes = 0;
    int64_t held_bytes = 0;
    for (recoup_id point = 0; point < graph->op_count; point++) {
        held_bytes += dying_bytes[point];
        peak_bytes = RC_MAX(peak_bytes, graph->ops[point].peak_bytes + held_bytes);
    }
    return peak_bytes;
}

static void charge(rc_player *player, const recoup_op *op, double overhead_seconds) {
    double seconds = op->seconds + overhead_seconds;
    player->seconds_at[player->point] += seconds;
    player->option->replay_seconds += seconds;
    player->option->replay_flops += op->flops;
}

static void charge_rerun(rc_player *player) {
    const recoup_graph *graph = player->graph;
    for (recoup_id id = 0; id < graph->op_count; id++) {
        bool skipped = rc_walk_skips(&player->walk, id);
        player->option->skips |= skipped;
        charge(player, skipped ? &(recoup_op){0} : &graph->ops[id], RC_RERUN_OVERHEAD_SECONDS);
    }
}

static recoup_status play_run(void *context, const rc_walk_op *run) {
    rc_player *player = context;
    const recoup_graph *graph = player->graph;
    int64_t made_bytes = 0;
    int64_t taken_bytes = 0;
    for (int32_t i = 0; i < run->output_count; i++) {
        recoup_id output = run->outputs[i];
        bool in_place = rc_walk_may_overwrite(&player->walk, output);
        if (!in_place) made_bytes += graph->values[output].bytes;
        if (rc_walk_lacks(&player->walk, output, run->op))
            taken_bytes += graph->values[output].bytes;
    }
    if (run->op == graph->op_count) {
        int64_t forward_bytes = rerun_peak_bytes(player, run);
        made_bytes = RC_MAX(made_bytes, forward_bytes);
        charge_rerun(player);
    } else {
        made_bytes += graph->ops[run->op].workspace_bytes;
        charge(player, &graph->ops[run->op], RC_REPLAY_OVERHEAD_SECONDS);
    }
    const recoup_event *event = &graph->events[player->point - rc_first_event_point(graph)];
    note_peak(player, event->level_bytes + player->held_bytes + made_bytes);
    player->held_bytes += taken_bytes;
    return RECOUP_OK;
}

static recoup_status play_load(void *context, recoup_id value) {
    rc_player *player = context;
    player->held_bytes += rc_own_bytes(&player->graph->values[value]);
    player->loaded_at[value] = player->point;
    return RECOUP_OK;
}

static void play_release(void *context, recoup_id value) {
    rc_player *player = context;
    player->held_bytes -= rc_own_bytes(&player->graph->values[value]);
}

static void play_discard(void *context, recoup_id value) {
    (void)context;
    (void)value;
}

recoup_status rc_player_init(rc_player *player, const recoup_graph *graph) {
    static const rc_walk_actions actions = {play_run, play_load, play_release, play_discard};
    *player =
        (rc_player){.graph = graph, .hopeless_peak_bytes = INT64_MAX, .hopeless_seconds = HUGE_VAL};
    RC_TRY(rc_walk_init(&player->walk, graph, &actions, player));
    if (!RC_NEW(player->bytes_at, rc_point_count(graph)) ||
        !RC_NEW(player->seconds_at, rc_point_count(graph)) ||
        !RC_NEW(player->loaded_at, graph->value_count) ||
        !RC_NEW(player->is_saved, graph->value_count) ||
        !RC_NEW(player->is_needed, graph->value_count) ||
        !RC_NEW(player->dying_bytes, graph->op_count + 1) ||
        !RC_NEW(player->pins_of_save, graph->save_count)) {
        rc_player_clear(player);
        return rc_no_memory();
    }
    for (recoup_id save = 0; save < graph->save_count; save++)
        player->is_saved[graph->saves[save].value] = true;
    return RECOUP_OK;
}

void rc_player_clear(rc_player *player) {
    rc_walk_clear(&player->walk);
    rc_free(player->bytes_at);
    rc_free(player->seconds_at);
    rc_free(player->loaded_at);
    rc_free(player->idle_at_peak);
    rc_free(player->is_saved);
    rc_free(player->is_needed);
    rc_free(player->dying_bytes);
    rc_free(player->pins_of_save);
    *player = (rc_player){0};
}

/* A re-run gains nothing from only some of an operation's results. */
static bool holds_all_results(const recoup_graph *graph, const recoup_op *op,
                              const uint8_t *fates) {
    for (int32_t i = 0; i < op->output_count; i++) {
        recoup_id output = rc_op_outputs(graph, op)[i];
        if ((graph->values[output].flags & RECOUP_REUSABLE) &&
            !(rc_is_reusable(graph, output) && rc_is_held(fates[output])))
            return false;
    }
    return true;
}

static void complete_rerun(rc_player *player, uint8_t *fates) {
    const recoup_graph *graph = player->graph;
    bool *needed = player->is_needed;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        const recoup_value *value = &graph->values[id];
        needed[id] =
            (value->flags & RECOUP_ARGUMENT) || (player->is_saved[id] && !rc_rerun_makes(value));
    }
    for (const recoup_op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (!holds_all_results(graph, op, fates)) continue;
        for (int32_t i = 0; i < op->output_count; i++)
            needed[rc_op_outputs(graph, op)[i]] |=
                rc_is_reusable(graph, rc_op_outputs(graph, op)[i]);
    }
    for (recoup_id id = 0; id < graph->value_count; id++) {
        if (!needed[id])
            fates[id] = RECOUP_RECOMPUTE;
        else if (!rc_is_held(fates[id]))
            fates[id] = RECOUP_KEEP;
    }
}

void rc_player_complete(rc_player *player, uint8_t *fates, bool rerun) {
    const recoup_graph *graph = player->graph;
    if (rerun) {
        complete_rerun(player, fates);
        return;
    }
    bool *needed = player->is_needed;
    for (recoup_id id = 0; id < graph->value_count; id++) needed[id] = player->is_saved[id];
    for (recoup_id id = graph->op_count - 1; id >= 0; id--) {
        const recoup_op *op = &graph->ops[id];
        bool runs = false;
        for (int32_t i = 0; i < op->output_count; i++) {
            recoup_id output = rc_op_outputs(graph, op)[i];
            runs |=
                needed[output] && graph->values[output].maker == id && !rc_is_held(fates[output]);
        }
        for (int32_t i = 0; runs && i < op->input_count; i++)
            needed[rc_op_inputs(graph, op)[i]] = true;
    }
    for (recoup_id id = 0; id < graph->value_count; id++) {
        if (!needed[id])
            fates[id] = RECOUP_RECOMPUTE;
        else if (graph->values[id].maker == RECOUP_NONE && !rc_is_held(fates[id]))
            fates[id] = RECOUP_KEEP;
    }
}

static void play_forward(rc_player *player, rc_option *option) {
    const recoup_graph *graph = player->graph;
    int64_t *bytes_at = player->bytes_at;
    memset(bytes_at, 0, (graph->op_count + 1) * sizeof *bytes_at);
    int64_t dropped_at_exit_bytes = 0;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        const recoup_value *value = &graph->values[id];
        int64_t bytes = rc_own_bytes(value);
        player->loaded_at[id] = RECOUP_NONE;
        if (option->fates[id] == RECOUP_KEEP) {
            option->bytes.kept_bytes += bytes;
            if (value->dies_at < graph->op_count) bytes_at[value->dies_at] += bytes;
        } else if (option->fates[id] == RECOUP_OFFLOAD) {
            option->bytes.offloaded_bytes += value->bytes;
            option->tier_bytes += rc_bytes_in_tier(value->bytes);
            option->transfer_count++;
        } else if (player->is_saved[id]) {
            option->bytes.recomputed_bytes += bytes;
            if (!option->rerun || value->dies_at >= graph->op_count) continue;
            bytes_at[value->dies_at] += bytes;
            dropped_at_exit_bytes += bytes;
        }
    }
    int64_t held_bytes = 0;
    for (recoup_id point = 0; point < graph->op_count; point++) {
        held_bytes += bytes_at[point];
        bytes_at[point] = held_bytes + graph->ops[point].peak_bytes;
        player->seconds_at[point] = graph->ops[point].seconds;
        option->forward_peak_bytes = RC_MAX(option->forward_peak_bytes, bytes_at[point]);
    }
    bytes_at[graph->op_count] = option->exit_bytes = held_bytes - dropped_at_exit_bytes;
    player->seconds_at[graph->op_count] = 0;
}

static void play_event(rc_player *player, const recoup_event *event) {
    recoup_id value = player->graph->saves[event->save].value;
    int32_t *pins = &player->pins_of_save[event->save];
    player->bytes_at[player->point] = RC_NO_BYTES;
    player->seconds_at[player->point] = event->seconds;
    if (event->kind != RECOUP_EVENT_USE) {
        if (*pins) rc_walk_unpin(&player->walk, value);
        rc_walk_drop_ticket(&player->walk, value);
    } else if (!*pins) {
        *pins = rc_walk_restore(&player->walk, value) == RECOUP_OK; /* complete fates never fail */
    }
    if (event->kind != RECOUP_EVENT_EARLY_DROP)
        note_peak(player, event->peak_bytes + player->held_bytes);
}

void rc_play(rc_player *player, rc_option *option) {
    const recoup_graph *graph = player->graph;
    *option = (rc_option){
        .fates = option->fates, .rerun = option->rerun, .backward_peak_bytes = RC_NO_BYTES};
    player->option = option;
    player->peak_at = RECOUP_NONE;
    play_forward(player, option);
    player->held_bytes = option->bytes.kept_bytes;
    player->walk.retain = (graph->flags & RECOUP_RETAINED) != 0;
    memset(player->pins_of_save, 0, graph->save_count * sizeof *player->pins_of_save);
    rc_walk_start(&player->walk, option->fates, option->rerun, NULL);
    for (int32_t index = 0; index < graph->event_count; index++) {
        player->point = rc_first_event_point(graph) + index;
        play_event(player, &graph->events[index]);
        if (option->backward_peak_bytes > player->hopeless_peak_bytes ||
            option->replay_seconds > player->hopeless_seconds)
            break;
    }
    if (player->walk.retain) rc_walk_evict(&player->walk);
    option->leftover_bytes = player->held_bytes;
    player->option = NULL;
}

recoup_status rc_options_add(rc_options *options, rc_player *player, const uint8_t *fates,
                             bool rerun) {
    if (!RC_RESERVE(*options, options->count + 1)) return rc_no_memory();
    rc_option *option = &options->at[options->count];
    *option =
        (rc_option){.fates = rc_duplicate(fates, player->graph->value_count, 1), .rerun = rerun};
    if (!option->fates) return rc_no_memory();
    options->count++;
    rc_player_complete(player, option->fates, rerun);
    rc_play(player, option);
    return RECOUP_OK;
}

void rc_options_clear(rc_options *options) {
    for (size_t i = 0; i < options->count; i++) rc_free(options->at[i].fates);
    rc_free(options->at);
    *options = (rc_options){0};
}
