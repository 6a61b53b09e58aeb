#include "graph/walk.h"

#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "graph/graph.h"

recoup_status rc_walk_init(rc_walk *walk, const recoup_graph *graph, const rc_walk_actions *actions,
                           void *context) {
    *walk = (rc_walk){.graph = graph, .actions = actions, .context = context};
    size_t values = graph->value_count;
    if (RC_NEW(walk->slots, values) && RC_NEW(walk->wanted, graph->op_count + 1) &&
        RC_NEW(walk->queued, graph->op_count + 1) &&
        RC_NEW(walk->stack, values + graph->edge_count + 1) && RC_NEW(walk->loads, values) &&
        RC_NEW(walk->rerun_edges, values))
        return RECOUP_OK;
    rc_walk_clear(walk);
    return rc_no_memory();
}

void rc_walk_clear(rc_walk *walk) {
    rc_free(walk->slots);
    rc_free(walk->wanted);
    rc_free(walk->queued);
    rc_free(walk->stack);
    rc_free(walk->loads);
    rc_free(walk->rerun_edges);
    *walk = (rc_walk){0};
}

static inline rc_walk_op op_at(const rc_walk *walk, recoup_id id) {
    const recoup_graph *graph = walk->graph;
    if (id == graph->op_count) return walk->rerun;
    const recoup_op *op = &graph->ops[id];
    return (rc_walk_op){id, rc_op_inputs(graph, op), rc_op_outputs(graph, op), op->input_count,
                        op->output_count};
}

static inline void release(rc_walk *walk, recoup_id value) {
    walk->slots[value].resident = walk->slots[value].kept = false;
    walk->actions->release(walk->context, value);
}

static inline void free_if_unneeded(rc_walk *walk, recoup_id value) {
    rc_slot *slot = &walk->slots[value];
    if (slot->uses || slot->pins || (slot->claims && !slot->again)) return;
    if (slot->resident && !(slot->kept && walk->retain)) release(walk, value);
    if (slot->stored && !walk->retain) {
        slot->stored = false;
        walk->actions->discard(walk->context, value);
    }
}

/* After a value's claims or location change, updates the claims on all that it is made from. */
static void propagate(rc_walk *walk, recoup_id changed) {
    size_t depth = 0;
    walk->stack[depth++] = changed;
    while (depth) {
        recoup_id value = walk->stack[--depth];
        rc_slot *slot = &walk->slots[value];
        if (value != changed && slot->claims == 0) free_if_unneeded(walk, value);
        bool wanting = slot->claims > 0 && slot->maker != RECOUP_NONE && !slot->stored &&
                       (!slot->resident || slot->again);
        if (wanting == slot->wanting) continue;
        slot->wanting = wanting;
        int32_t change = wanting ? 1 : -1;
        if ((walk->wanted[slot->maker] += change) != (wanting ? 1 : 0)) continue;
        rc_walk_op run = op_at(walk, slot->maker);
        for (int32_t i = 0; i < run.input_count; i++) {
            walk->slots[run.inputs[i]].claims += change;
            walk->stack[depth++] = run.inputs[i];
        }
    }
}

static void link_rerun(rc_walk *walk) {
    const recoup_graph *graph = walk->graph;
    int32_t count = 0;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        walk->slots[id].maker = RECOUP_NONE;
        if (graph->values[id].flags & RECOUP_ARGUMENT) walk->rerun_edges[count++] = id;
    }
    for (recoup_id id = 0; id < graph->value_count; id++) {
        rc_slot *slot = &walk->slots[id];
        slot->handed = (slot->kept || slot->stored) && rc_is_reusable(graph, id);
        if (slot->handed) walk->rerun_edges[count++] = id;
    }
    int32_t inputs = count;
    for (recoup_id save = 0; save < graph->save_count; save++) {
        recoup_id id = graph->saves[save].value;
        rc_slot *slot = &walk->slots[id];
        if (!rc_rerun_makes(&graph->values[id]) || slot->handed || slot->maker != RECOUP_NONE)
            continue;
        slot->maker = graph->op_count;
        walk->rerun_edges[count++] = id;
    }
    walk->rerun = (rc_walk_op){graph->op_count, walk->rerun_edges, walk->rerun_edges + inputs,
                               inputs, count - inputs};
}

void rc_walk_start(rc_walk *walk, const uint8_t *fates, bool rerun, const bool *dropped) {
    const recoup_graph *graph = walk->graph;
    memset(walk->wanted, 0, (graph->op_count + 1) * sizeof *walk->wanted);
    for (recoup_id id = 0; id < graph->value_count; id++)
        walk->slots[id] = (rc_slot){.maker = graph->values[id].maker,
                                    .resident = fates[id] == RECOUP_KEEP,
                                    .kept = fates[id] == RECOUP_KEEP,
                                    .stored = fates[id] == RECOUP_OFFLOAD,
                                    .again = fates[id] == RECOUP_RECOMPUTE_EACH};
    if (rerun) link_rerun(walk);
    for (recoup_id save = 0; save < graph->save_count; save++)
        if (!(dropped && dropped[save])) rc_walk_add_ticket(walk, graph->saves[save].value);
    for (recoup_id id = 0; id < graph->value_count; id++) free_if_unneeded(walk, id);
}

typedef struct route {
    recoup_id first_op, last_op;
    size_t load_count;
} route;

/* Queues the fewest operations that make `target`, and counts the uses of their inputs. */
static recoup_status find_route(rc_walk *walk, recoup_id target, route *found) {
    size_t depth = 0;
    walk->stack[depth++] = target;
    while (depth) {
        recoup_id value = walk->stack[--depth];
        const rc_slot *slot = &walk->slots[value];
        if (slot->resident) continue;
        if (slot->stored) {
            walk->loads[found->load_count++] = value;
            continue;
        }
        if (slot->maker == RECOUP_NONE)
            return rc_fail(RECOUP_LOST, "a value that it is made from was overwritten");
        if (walk->queued[slot->maker]) continue;
        walk->queued[slot->maker] = true;
        found->first_op = RC_MIN(found->first_op, slot->maker);
        found->last_op = RC_MAX(found->last_op, slot->maker);
        rc_walk_op run = op_at(walk, slot->maker);
        for (int32_t i = 0; i < run.input_count; i++)
            if (walk->slots[run.inputs[i]].uses++ == 0) walk->stack[depth++] = run.inputs[i];
    }
    return RECOUP_OK;
}

static recoup_status replay(rc_walk *walk, recoup_id op) {
    rc_walk_op run = op_at(walk, op);
    RC_TRY(walk->actions->run(walk->context, &run));
    for (int32_t i = 0; i < run.output_count; i++) {
        recoup_id output = run.outputs[i];
        if (!rc_walk_lacks(walk, output, op)) continue;
        walk->slots[output].resident = true;
        propagate(walk, output);
        free_if_unneeded(walk, output);
    }
    for (int32_t i = 0; i < run.input_count; i++) {
        walk->slots[run.inputs[i]].uses--;
        free_if_unneeded(walk, run.inputs[i]);
    }
    return RECOUP_OK;
}

static recoup_status follow_route(rc_walk *walk, const route *found) {
    for (size_t i = 0; i < found->load_count; i++) {
        RC_TRY(walk->actions->load(walk->context, walk->loads[i]));
        walk->slots[walk->loads[i]].resident = true;
    }
    for (recoup_id op = found->first_op; op <= found->last_op; op++) {
        if (!walk->queued[op]) continue;
        walk->queued[op] = false;
        RC_TRY(replay(walk, op));
    }
    return RECOUP_OK;
}

recoup_status rc_walk_restore(rc_walk *walk, recoup_id value) {
    walk->slots[value].pins++;
    if (walk->slots[value].resident) return RECOUP_OK;
    route found = {.first_op = INT32_MAX, .last_op = RECOUP_NONE};
    recoup_status status = find_route(walk, value, &found);
    if (status == RECOUP_OK) status = follow_route(walk, &found);
    if (status == RECOUP_OK) return RECOUP_OK;
    walk->slots[value].pins--;
    memset(walk->queued, 0, (walk->graph->op_count + 1) * sizeof *walk->queued);
    for (recoup_id id = 0; id < walk->graph->value_count; id++) walk->slots[id].uses = 0;
    return status;
}

void rc_walk_unpin(rc_walk *walk, recoup_id value) {
    walk->slots[value].pins--;
    free_if_unneeded(walk, value);
}

void rc_walk_add_ticket(rc_walk *walk, recoup_id value) {
    if (walk->slots[value].claims++ == 0) propagate(walk, value);
}

void rc_walk_drop_ticket(rc_walk *walk, recoup_id value) {
    walk->slots[value].claims--;
    propagate(walk, value);
    free_if_unneeded(walk, value);
}

void rc_walk_evict(rc_walk *walk) {
    for (recoup_id id = 0; id < walk->graph->value_count; id++) {
        rc_slot *slot = &walk->slots[id];
        slot->pins = 0;
        if (!slot->resident || slot->kept) continue;
        release(walk, id);
        propagate(walk, id);
    }
}

/* Adds the inputs of the operation that has yet to make `value`, once. Returns the new depth. */
static size_t push_inputs(rc_walk *walk, recoup_id value, size_t depth) {
    const rc_slot *slot = &walk->slots[value];
    if (!slot->wanting || walk->queued[slot->maker]) return depth;
    walk->queued[slot->maker] = true;
    rc_walk_op run = op_at(walk, slot->maker);
    for (int32_t i = 0; i < run.input_count; i++) walk->stack[depth++] = run.inputs[i];
    return depth;
}

bool rc_walk_reads(rc_walk *walk, const bool *marked, recoup_id value) {
    const recoup_graph *graph = walk->graph;
    size_t depth = 0;
    for (recoup_id save = 0; save < graph->save_count; save++)
        if (marked[save]) depth = push_inputs(walk, graph->saves[save].value, depth);
    while (depth && walk->stack[depth - 1] != value)
        depth = push_inputs(walk, walk->stack[depth - 1], depth - 1);
    memset(walk->queued, 0, (graph->op_count + 1) * sizeof *walk->queued);
    return depth > 0;
}

bool rc_walk_skips(const rc_walk *walk, recoup_id op) {
    rc_walk_op skipped = op_at(walk, op);
    bool any = false;
    for (int32_t i = 0; i < skipped.output_count; i++) {
        recoup_id output = skipped.outputs[i];
        if (!(walk->graph->values[output].flags & RECOUP_REUSABLE)) continue;
        if (!walk->slots[output].handed) return false;
        any = true;
    }
    return any;
}

bool rc_walk_may_overwrite(const rc_walk *walk, recoup_id output) {
    recoup_id replaced = walk->graph->values[output].replaces;
    if (replaced == RECOUP_NONE) return false;
    const rc_slot *slot = &walk->slots[replaced];
    if (!slot->resident || slot->kept || slot->stored || slot->pins || slot->uses != 1)
        return false;
    const rc_slot *made = &walk->slots[output];
    bool ends_pending = made->wanting && !made->again && walk->wanted[made->maker] == 1;
    return slot->again || (slot->claims == 1 && ends_pending);
}
