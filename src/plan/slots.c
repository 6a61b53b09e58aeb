#include "plan/slots.h"

#include "base/error.h"
#include "graph/prefetch.h"

/* Consecutive calls of one block. They need its weights from point `from` to before `until`. */
typedef struct timed_turn {
    rc_turn turn; /* first, so that `add_load` can cast it */
    recoup_load load;
    size_t from, until;
} timed_turn;

typedef struct lister {
    rc_prefetcher prefetcher; /* first, for the same reason */
    rc_loader *loader;
    size_t point;
} lister;

/* The order of the turns is known, so each load serves its turn, and no turn needs two loads. */
static recoup_status add_load(rc_prefetcher *prefetcher, size_t slot, rc_turn *turn) {
    (void)slot;
    const lister *self = (lister *)prefetcher;
    const timed_turn *timed = (timed_turn *)turn;
    recoup_plan *plan = self->loader->plan;
    self->loader->points[plan->load_count] = (rc_load_points){self->point, timed->from};
    plan->loads[plan->load_count++] = timed->load;
    plan->streamed_bytes += timed->load.bytes;
    return RECOUP_OK;
}

/* Lists one pass's turns, and returns their number. `first_points` has a point for each call. */
static size_t list_turns(const recoup_profile *profile, const rc_placement *placement,
                         recoup_direction direction, const size_t *first_points,
                         timed_turn *turns) {
    bool backward = direction == RECOUP_BACKWARD;
    size_t count = 0;
    for (size_t i = 0; i < profile->calls.count; i++) {
        size_t index = backward ? profile->calls.count - 1 - i : i;
        const rc_call *call = &profile->calls.at[index];
        const recoup_graph *graph = &call->program->graph;
        if (placement->homes[index] == RECOUP_NONE || (backward && !graph->event_count)) continue;
        const rc_call *first = profile->calls.at;
        while (!rc_same_weights(first, call)) first++;
        if (!count || turns[count - 1].turn.weights != first) {
            if (count) turns[count - 1].turn.next[direction] = &turns[count].turn;
            turns[count++] = (timed_turn){.turn.weights = first,
                                          .load = {.call = (int32_t)index,
                                                   .tier = placement->homes[index],
                                                   .bytes = call->measured.weight_bytes},
                                          .from = first_points[index]};
        }
        turns[count - 1].until =
            first_points[index] + (backward ? graph->event_count : graph->op_count) + 1;
    }
    return count;
}

static recoup_status play_pass(lister *self, recoup_direction direction, timed_turn *turns,
                               size_t count) {
    /* A step begins by prefetching for the first turns of forward. */
    if (count && direction == RECOUP_FORWARD)
        RC_TRY(rc_prefetch(&self->prefetcher, &turns->turn, direction));
    for (timed_turn *each = turns; each < turns + count; each++) {
        size_t slot = 0;
        self->point = each->from;
        RC_TRY(rc_prefetch_for_turn(&self->prefetcher, &each->turn, direction, &slot));
        self->point = each->until;
        RC_TRY(rc_prefetch(&self->prefetcher, each->turn.next[direction], direction));
    }
    return RECOUP_OK;
}

recoup_status rc_loader_list(rc_loader *loader, const recoup_profile *profile,
                             const rc_placement *placement, const size_t *forward_from,
                             const size_t *backward_from) {
    size_t calls = profile->calls.count;
    timed_turn *turns = NULL;
    if (!RC_NEW(loader->plan->loads, 2 * calls) || !RC_NEW(loader->points, 2 * calls) ||
        !RC_NEW(turns, calls))
        return rc_no_memory();
    lister self = {{.fill = add_load, .slot_count = RC_MAX(placement->slots, 1)}, loader, 0};
    recoup_status status = RECOUP_OK;
    for (int way = RECOUP_FORWARD; way <= RECOUP_BACKWARD && status == RECOUP_OK; way++) {
        const size_t *first_points = way == RECOUP_FORWARD ? forward_from : backward_from;
        size_t count = list_turns(profile, placement, way, first_points, turns);
        status = play_pass(&self, way, turns, count);
    }
    rc_free(self.prefetcher.slots.at);
    rc_free(turns);
    return status;
}

double rc_loader_advance(rc_loader *loader, size_t point, double now, double *free_at,
                         double *seconds) {
    recoup_plan *plan = loader->plan;
    while (loader->started < plan->load_count && loader->points[loader->started].start <= point) {
        recoup_load *load = &plan->loads[loader->started++];
        const recoup_link *link = &loader->links[load->tier];
        load->from_seconds = RC_MAX(now, free_at[load->tier]);
        free_at[load->tier] = load->until_seconds =
            load->from_seconds + link->latency_seconds +
            ((double)load->bytes / link->in_bytes_per_second);
        *seconds += (double)load->bytes * link->compute_seconds_per_byte;
    }
    for (; loader->arrived < loader->started && loader->points[loader->arrived].need <= point;
         loader->arrived++)
        now = RC_MAX(now, plan->loads[loader->arrived].until_seconds);
    return now;
}
