#include "plan/problem.h"

#include "base/error.h"
#include "graph/graph.h"
#include "plan/price.h"

rc_work rc_work_of(const recoup_graph *graph) {
    rc_work sum = {0};
    for (int32_t i = 0; i < graph->op_count; i++) sum.forward_seconds += graph->ops[i].seconds;
    for (int32_t i = 0; i < graph->event_count; i++)
        sum.backward_seconds += graph->events[i].seconds;
    return sum;
}

static recoup_status find_fixed_menu(rc_problem *problem, size_t index) {
    const rc_call *call = &problem->profile->calls.at[index];
    if (index > 0 && call[-1].program == call->program && call[-1].rule == call->rule &&
        call[-1].vote == call->vote && call[-1].tiers == call->tiers &&
        call[-1].can_checkpoint == call->can_checkpoint) {
        problem->menus[index] = problem->menus[index - 1];
        return RECOUP_OK;
    }
    rc_player player;
    RC_TRY(rc_player_init(&player, &call->program->graph));
    recoup_status status =
        rc_rule_option(call->rule, call->vote, rc_problem_may_checkpoint(problem, call),
                       call->tiers != 0, &player, &problem->fixed[index]);
    rc_player_clear(&player);
    problem->menus[index] = &problem->fixed[index];
    return status;
}

static recoup_status find_menu(rc_problem *problem, size_t index, unsigned families) {
    const rc_call *call = &problem->profile->calls.at[index];
    if (rc_problem_may_checkpoint(problem, call)) families |= RC_CHECKPOINTED;
    if (call->rule == RC_RULE_PLANNED)
        return rc_program_options(call->program, families, &problem->menus[index]);
    RC_TRY(find_fixed_menu(problem, index));
    problem->fixed_tier_bytes += rc_scaled(call, problem->menus[index]->at[0].tier_bytes);
    return RECOUP_OK;
}

static void survey(rc_problem *problem, const rc_placement *placement) {
    const recoup_profile *profile = problem->profile;
    rc_work work = {0};
    int64_t largest_bytes = 0;
    for (size_t i = 0; i < profile->calls.count; i++) {
        const rc_call *call = &profile->calls.at[i];
        const recoup_graph *graph = &call->program->graph;
        if (i == 0 || call->program != call[-1].program) {
            work = rc_work_of(graph);
            largest_bytes = 0;
            for (recoup_id save = 0; save < graph->save_count; save++)
                largest_bytes =
                    RC_MAX(largest_bytes, rc_own_bytes(&graph->values[graph->saves[save].value]));
        }
        problem->plain_seconds += (work.forward_seconds + work.backward_seconds) * call->scale;
        problem->largest_bytes = RC_MAX(problem->largest_bytes, rc_scaled(call, largest_bytes));
        problem->point_count += rc_point_count(graph);
        problem->can_offload |= call->tiers != 0 && problem->capacity_bytes > 0;
        problem->has_choice |= call->rule == RC_RULE_PLANNED;
        if (placement && placement->homes[i] != RECOUP_NONE)
            problem->loaded_bytes +=
                (double)call->measured.weight_bytes / (double)profile->calls.count;
    }
}

recoup_status rc_problem_init(rc_problem *problem, const recoup_profile *profile,
                              const recoup_request *request, const rc_placement *placement,
                              bool trims) {
    *problem = (rc_problem){.profile = profile, .request = request};
    size_t calls = profile->calls.count;
    if (!RC_NEW(problem->menus, calls) || !RC_NEW(problem->fixed, calls)) return rc_no_memory();
    rc_problem_use_links(problem, request->link_count);
    survey(problem, placement);
    unsigned families = (problem->can_offload ? RC_OFFLOADING : 0) | (trims ? RC_TRIMMED : 0);
    for (size_t i = 0; i < calls; i++) RC_TRY(find_menu(problem, i, families));
    rc_problem_use_links(problem, request->link_count);
    return RECOUP_OK;
}

void rc_problem_clear(rc_problem *problem) {
    for (size_t i = 0; problem->fixed && i < problem->profile->calls.count; i++)
        rc_options_clear(&problem->fixed[i]);
    rc_free(problem->fixed);
    rc_free((void *)problem->menus);
    *problem = (rc_problem){0};
}

/* Each link is taken to be used in proportion to its tier's capacity. */
void rc_problem_use_links(rc_problem *problem, size_t count) {
    double capacity = 0;
    double out_seconds = 0;
    double in_seconds = 0;
    recoup_link pool = {.out_bytes_per_second = 1, .in_bytes_per_second = 1};
    for (size_t i = 0; i < count; i++) {
        const recoup_link *link = &problem->request->links[i];
        double room = (double)rc_capacity_bytes(link);
        capacity += room;
        out_seconds = RC_MAX(out_seconds, room / link->out_bytes_per_second);
        in_seconds = RC_MAX(in_seconds, room / link->in_bytes_per_second);
        pool.latency_seconds += room * link->latency_seconds;
        pool.compute_seconds_per_byte += room * link->compute_seconds_per_byte;
    }
    if (capacity > 0) {
        pool.out_bytes_per_second = capacity / out_seconds;
        pool.in_bytes_per_second = capacity / in_seconds;
        pool.latency_seconds /= capacity;
        pool.compute_seconds_per_byte /= capacity;
    }
    problem->link_count = count;
    problem->link = pool;
    /* Calls without a choice may offload more than there is room for; the rest stays on the
     * device. */
    problem->capacity_bytes = RC_MAX((int64_t)capacity, problem->fixed_tier_bytes);
}

double rc_problem_least_price(const rc_problem *problem) {
    return rc_least_price(problem->request->links, problem->link_count) * problem->plain_seconds;
}

int64_t rc_problem_supply_bytes(const rc_problem *problem, double tier_price) {
    double price = problem->plain_seconds > 0 ? tier_price / problem->plain_seconds : 1;
    int64_t bytes = rc_supply_bytes(problem->request->links, problem->link_count, price);
    return RC_MAX(bytes, problem->fixed_tier_bytes);
}

/* Roughly a block's peak if all of it is recomputed at once, and the bytes of its opaque values,
 * which are held until then. */
typedef struct demand {
    int64_t peak_bytes, opaque_bytes;
} demand;

static demand demand_of(const recoup_graph *graph) {
    demand sum = {0};
    for (recoup_id id = 0; id < graph->op_count; id++)
        sum.peak_bytes = RC_MAX(sum.peak_bytes, graph->ops[id].peak_bytes);
    for (int32_t i = 0; i < graph->event_count; i++)
        sum.peak_bytes = RC_MAX(sum.peak_bytes, graph->events[i].peak_bytes);
    for (recoup_id save = 0; save < graph->save_count; save++)
        sum.peak_bytes += rc_own_bytes(&graph->values[graph->saves[save].value]);
    for (recoup_id id = 0; id < graph->value_count; id++)
        if (graph->values[id].maker == RECOUP_NONE)
            sum.opaque_bytes += rc_own_bytes(&graph->values[id]);
    return sum;
}

bool rc_has_ample_room(const recoup_profile *profile, int64_t limit_bytes) {
    double held_bytes = 0;
    demand own = {0};
    for (size_t i = 0; i < profile->calls.count; i++) {
        const rc_call *call = &profile->calls.at[i];
        if (call->rule != RC_RULE_PLANNED) return false;
        if (i == 0 || call->program != call[-1].program) own = demand_of(&call->program->graph);
        const recoup_call *at = &call->measured;
        int64_t level_bytes = RC_MAX(RC_MAX(at->forward_level_bytes, at->backward_level_bytes),
                                     RC_MAX(at->after_forward_bytes, at->after_backward_bytes));
        held_bytes += (double)rc_scaled(call, own.opaque_bytes);
        double need_bytes = held_bytes + (double)(level_bytes + rc_scaled(call, own.peak_bytes));
        if (2 * need_bytes > (double)limit_bytes) return false;
    }
    return limit_bytes > 0;
}
