#include "plan/layout.h"

#include "base/error.h"
#include "graph/graph.h"

static recoup_status allocate(rc_simulation *s, const rc_option *const *options) {
    size_t calls = s->profile->calls.count;
    rc_plan *plan = s->plan;
    if (!RC_NEW(s->forward_from, calls) || !RC_NEW(s->backward_from, calls) ||
        !RC_NEW(plan->shown.calls, calls))
        return rc_no_memory();
    size_t points = 1;
    size_t transfers = 0;
    for (size_t i = 0; i < calls; i++) {
        s->forward_from[i] = points;
        points += rc_first_event_point(&s->profile->calls.at[i].program->graph);
        transfers += options[i]->transfer_count;
    }
    s->first_backward = points;
    for (size_t i = calls; i-- > 0;) {
        s->backward_from[i] = points;
        points += s->profile->calls.at[i].program->graph.event_count + 1;
    }
    s->point_count = plan->shown.point_count = points;
    if (!RC_NEW(plan->shown.points, points) || !RC_NEW(s->seconds, points) ||
        !RC_NEW(plan->shown.transfers, transfers) || !RC_NEW(plan->timings, transfers) ||
        !RC_NEW(plan->fetches, transfers) || !RC_NEW(s->courses, transfers) ||
        !RC_NEW(s->queue, transfers) ||
        !RC_NEW(s->crests, transfers ? points - s->first_backward : 0))
        return rc_no_memory();
    s->points = plan->shown.points;
    return RECOUP_OK;
}

static void list_transfers(rc_simulation *s, size_t index, const rc_option *option,
                           const rc_player *player) {
    const rc_call *call = &s->profile->calls.at[index];
    const recoup_graph *graph = player->graph;
    recoup_plan *shown = &s->plan->shown;
    size_t first = shown->transfer_count;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        if (option->fates[id] != RECOUP_OFFLOAD) continue;
        const recoup_value *value = &graph->values[id];
        size_t from = s->forward_from[index];
        bool outlives = value->dies_at == graph->op_count;
        /* A result that a re-run reuses is offloaded as soon as it is made, because a compiled
         * block's tape shows no use of it. */
        bool is_handed = option->rerun && rc_is_reusable(graph, id);
        int32_t start =
            is_handed ? RC_MIN(value->born_at + 1, graph->op_count) : value->first_use_at;
        rc_course made = {.start = from + start,
                          .dies = from + value->dies_at + outlives,
                          .need = s->point_count};
        if (player->loaded_at[id] != RECOUP_NONE)
            made.need =
                s->backward_from[index] + player->loaded_at[id] - rc_first_event_point(graph);
        size_t place = shown->transfer_count++;
        for (; place > first && s->courses[place - 1].start > made.start; place--) {
            s->courses[place] = s->courses[place - 1];
            shown->transfers[place] = shown->transfers[place - 1];
        }
        s->courses[place] = made;
        shown->transfers[place] = (recoup_transfer){
            .call = (int32_t)index, .value = id, .bytes = rc_scaled(call, value->bytes)};
    }
}

/* `below_bytes` is what earlier calls keep; `above_bytes` what later ones leave behind. */
static void lay_out_call(rc_simulation *s, size_t index, const rc_option *option,
                         const rc_player *player, int64_t below_bytes, int64_t above_bytes) {
    const rc_call *call = &s->profile->calls.at[index];
    const recoup_call *at = &call->measured;
    int32_t gap = player->graph->op_count;
    int32_t end = rc_point_count(player->graph);
    double record_seconds = rc_pays_for_tape(call, option) ? s->request->record_seconds : 0;
    s->record_seconds += gap * record_seconds;
    for (int32_t point = 0; point <= end; point++) {
        size_t place = point <= gap ? s->forward_from[index] + point
                                    : s->backward_from[index] + (point - gap - 1);
        int64_t own_bytes = point < end ? player->bytes_at[point] : option->leftover_bytes;
        int64_t level_bytes = at->forward_level_bytes;
        if (point == gap) level_bytes = at->after_forward_bytes;
        if (point > gap) level_bytes = above_bytes + at->backward_level_bytes;
        if (point == end) level_bytes = above_bytes + at->after_backward_bytes;
        int64_t bytes = below_bytes + level_bytes + rc_scaled(call, own_bytes);
        s->points[place] = (recoup_point){.call = (int32_t)index, .bytes = RC_MAX(bytes, 0)};
        s->seconds[place] = point < end ? player->seconds_at[point] * call->scale : 0;
        if (point < gap) s->seconds[place] += record_seconds;
    }
}

static recoup_status note_call(rc_simulation *s, size_t index, const rc_option *option) {
    const rc_call *call = &s->profile->calls.at[index];
    recoup_plan *shown = &s->plan->shown;
    recoup_call_plan *noted = &shown->calls[shown->call_count++];
    noted->fates = rc_duplicate(option->fates, call->program->graph.value_count, 1);
    if (!noted->fates) return rc_no_memory();
    noted->rerun = option->rerun;
    noted->untaped = s->request->record_seconds > 0 && rc_is_untaped(call, option);
    noted->bytes = (recoup_bytes){rc_scaled(call, option->bytes.kept_bytes),
                                  rc_scaled(call, option->bytes.recomputed_bytes),
                                  rc_scaled(call, option->bytes.offloaded_bytes)};
    noted->replay_seconds = option->replay_seconds * call->scale;
    shown->bytes.kept_bytes += noted->bytes.kept_bytes;
    shown->bytes.recomputed_bytes += noted->bytes.recomputed_bytes;
    shown->bytes.offloaded_bytes += noted->bytes.offloaded_bytes;
    shown->replay_seconds += noted->replay_seconds;
    shown->replay_flops += option->replay_flops * call->scale;
    return RECOUP_OK;
}

static recoup_status lay_out_calls(rc_simulation *s, const rc_option *const *options,
                                   rc_player *player) {
    const rc_call *calls = s->profile->calls.at;
    int64_t above_bytes = 0;
    for (size_t i = 0; i < s->profile->calls.count; i++)
        above_bytes += rc_scaled(&calls[i], options[i]->leftover_bytes);
    s->points[0] = (recoup_point){.call = RECOUP_NONE, .bytes = s->profile->lead_in_bytes};
    for (size_t i = 0; i < s->profile->calls.count; i++) {
        if (player->graph != &calls[i].program->graph) {
            rc_player_clear(player);
            RC_TRY(rc_player_init(player, &calls[i].program->graph));
        }
        rc_option played = *options[i];
        if (i == 0 || options[i] != options[i - 1]) rc_play(player, &played);
        above_bytes -= rc_scaled(&calls[i], played.leftover_bytes);
        lay_out_call(s, i, &played, player, s->plan->shown.bytes.kept_bytes, above_bytes);
        list_transfers(s, i, &played, player);
        RC_TRY(note_call(s, i, &played));
    }
    return RECOUP_OK;
}

recoup_status rc_lay_out(rc_simulation *s, const rc_option *const *options) {
    if (!RC_NEW(s->plan, 1)) return rc_no_memory();
    RC_TRY(allocate(s, options));
    rc_player player = {0};
    recoup_status status = lay_out_calls(s, options, &player);
    rc_player_clear(&player);
    recoup_plan *shown = &s->plan->shown;
    shown->plain_seconds = -shown->replay_seconds - s->record_seconds;
    for (size_t point = 0; point < s->point_count; point++)
        shown->plain_seconds += s->seconds[point];
    return status;
}

void rc_simulation_clear(rc_simulation *s) {
    rc_free(s->loader.points);
    rc_free(s->seconds);
    rc_free(s->forward_from);
    rc_free(s->backward_from);
    rc_free(s->courses);
    rc_free(s->queue);
    rc_free(s->crests);
}
