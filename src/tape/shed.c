/* Values are shed one at a time, starting with the cheapest to replay per byte. Times are estimated
 * from FLOPs and bytes, as a new shape has not been timed. */
#include "tape/shed.h"

#include <math.h>

#include "graph/model.h"
#include "tape/cell.h"

static const recoup_op *maker_of(const recoup_graph *graph, recoup_id value) {
    return &graph->ops[graph->values[value].maker];
}

static bool is_intact(const rc_cell *cell) { return rc_cell_is_held(cell) && !cell->is_lost; }

/* A reserve (see tape.h) has no spare copy, so check it for writes before a replay relies on it. */
static void update_replayable(rc_tape *tape) {
    const recoup_graph *graph = &tape->graph;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        rc_cell *cell = &tape->cells.at[id];
        if (cell->is_unwatched && cell->place.buffer) rc_cell_look_for_write(tape, id);
        if (!cell->is_replayable) continue;
        const recoup_op *op = maker_of(graph, id);
        for (int32_t i = 0; i < op->input_count; i++) {
            const rc_cell *input = &tape->cells.at[rc_op_inputs(graph, op)[i]];
            cell->is_replayable &= !input->is_lost && (input->is_replayable || is_intact(input));
        }
    }
}

/* Marks what backward needs, with all that has to be replayed for it. If `as_if_shed`, no value
 * that can be replayed counts as held. */
static void mark_needed(rc_tape *tape, bool as_if_shed) {
    const recoup_graph *graph = &tape->graph;
    for (recoup_id id = 0; id < graph->value_count; id++)
        tape->cells.at[id].is_needed = tape->cells.at[id].tickets > 0;
    for (recoup_id id = graph->value_count - 1; id >= 0; id--) {
        const rc_cell *cell = &tape->cells.at[id];
        if (!cell->is_needed || !cell->is_replayable || (rc_cell_is_held(cell) && !as_if_shed))
            continue;
        const recoup_op *op = maker_of(graph, id);
        for (int32_t i = 0; i < op->input_count; i++)
            tape->cells.at[rc_op_inputs(graph, op)[i]].is_needed = true;
    }
}

static bool runs_anyway(const rc_tape *tape, const recoup_op *op) {
    for (int32_t i = 0; i < op->output_count; i++) {
        const rc_cell *cell = &tape->cells.at[rc_op_outputs(&tape->graph, op)[i]];
        if (cell->is_needed && !rc_cell_is_held(cell)) return true;
    }
    return false;
}

typedef struct search {
    recoup_id *stack;
    recoup_id *seen_for; /* for each operation: one more than the value whose cost it is part of */
} search;

/* The time of the operations that backward would have to run, only to make `value`. */
static double added_seconds(const rc_tape *tape, const search *s, recoup_id value) {
    const recoup_graph *graph = &tape->graph;
    double seconds = 0;
    size_t depth = 0;
    s->stack[depth++] = graph->values[value].maker;
    s->seen_for[graph->values[value].maker] = value + 1;
    while (depth) {
        const recoup_op *op = &graph->ops[s->stack[--depth]];
        if (runs_anyway(tape, op)) continue;
        seconds += rc_model_op_seconds(graph, op, &tape->device->traits);
        for (int32_t i = 0; i < op->input_count; i++) {
            recoup_id input = rc_op_inputs(graph, op)[i];
            recoup_id maker = graph->values[input].maker;
            if (rc_cell_is_held(&tape->cells.at[input]) || s->seen_for[maker] == value + 1)
                continue;
            s->seen_for[maker] = value + 1;
            s->stack[depth++] = maker;
        }
    }
    return seconds;
}

static bool frees_memory(const rc_cell *cell) {
    return cell->place.buffer && !cell->place.parcel && cell->counted_bytes > 0;
}

static rc_drop cheapest_value(rc_tape *tape) {
    const recoup_graph *graph = &tape->graph;
    rc_drop best = {RECOUP_NONE, HUGE_VAL};
    search s = {0};
    if (RC_NEW(s.stack, graph->op_count) && RC_NEW(s.seen_for, graph->op_count)) {
        mark_needed(tape, false);
        for (recoup_id id = 0; id < graph->value_count; id++) {
            const rc_cell *cell = &tape->cells.at[id];
            if (!cell->is_replayable || cell->is_lost || !frees_memory(cell)) continue;
            double seconds = cell->is_needed ? added_seconds(tape, &s, id) : 0;
            double seconds_per_byte = seconds / (double)cell->counted_bytes;
            if (seconds_per_byte < best.seconds_per_byte) best = (rc_drop){id, seconds_per_byte};
        }
    }
    rc_free(s.stack);
    rc_free(s.seen_for);
    return best;
}

static rc_drop rerun_as_drop(const rc_tape *tape) {
    const recoup_graph *graph = &tape->graph;
    rc_drop none = {RECOUP_NONE, HUGE_VAL};
    int64_t freed_bytes = 0;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        const rc_cell *cell = &tape->cells.at[id];
        if ((graph->values[id].flags & RECOUP_ARGUMENT) && !is_intact(cell)) return none;
        if (rc_rerun_makes(&graph->values[id]) && frees_memory(cell))
            freed_bytes += cell->counted_bytes;
    }
    if (!freed_bytes || !rc_rerun_pays(tape->held_bytes - freed_bytes, tape->held_bytes))
        return none;
    double seconds = 0;
    for (recoup_id id = 0; id < graph->op_count; id++)
        seconds += rc_model_op_seconds(graph, &graph->ops[id], &tape->device->traits);
    return (rc_drop){RECOUP_RERUN, seconds / (double)freed_bytes};
}

rc_drop rc_tape_cheapest_drop(rc_tape *tape) {
    rc_drop drop = {RECOUP_NONE, HUGE_VAL};
    if (!rc_tape_can_shed(tape)) return drop;
    update_replayable(tape);
    if (!tape->rerun) drop = cheapest_value(tape);
    if (drop.value == RECOUP_NONE && tape->can_rerun_later) drop = rerun_as_drop(tape);
    return drop;
}

bool rc_tape_drop_cheapest(rc_tape *tape) {
    rc_drop drop = rc_tape_cheapest_drop(tape);
    if (drop.value == RECOUP_NONE) return false;
    rc_walk_clear(&tape->walk);
    tape->has_shed = true;
    if (drop.value != RECOUP_RERUN) {
        rc_cell_release(tape, drop.value);
        return true;
    }
    tape->rerun = true;
    for (recoup_id id = 0; id < tape->graph.value_count; id++)
        if (rc_rerun_makes(&tape->graph.values[id])) rc_cell_empty(tape, id);
    return true;
}

bool rc_tape_offload_one(rc_tape *tape) {
    if (!rc_tape_can_shed(tape) || !tape->tiers->at[0]) return false;
    rc_guide_drop_routes(&tape->guide);
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        const rc_cell *cell = &tape->cells.at[id];
        /* The caller may still write to an argument or result, which a tier's copy would miss. */
        if (!cell->place.buffer || cell->place.parcel || cell->spare || cell->is_lost ||
            (tape->phase == RC_WATCHING && (cell->is_source || cell->is_result)))
            continue;
        rc_cell_offload(tape, id);
        if (!cell->place.parcel) continue;
        rc_walk_clear(&tape->walk);
        tape->has_shed = true;
        return true;
    }
    return false;
}

void rc_tape_go_lean(rc_tape *tape) {
    if (tape->rule != RC_RULE_PLANNED || tape->rerun) return;
    tape->holding = RC_HOLDS_LEAST;
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        const rc_cell *cell = &tape->cells.at[id];
        /* The operation under way may be writing to its input. */
        if (cell->is_replayable && !cell->place.parcel && !cell->is_written)
            rc_cell_release(tape, id);
    }
}

void rc_tape_mark_reserves(rc_tape *tape) {
    const recoup_graph *graph = &tape->graph;
    if (tape->rule != RC_RULE_PLANNED || tape->rerun) return;
    mark_needed(tape, true);
    for (recoup_id id = 0; id < graph->value_count; id++) {
        rc_cell *cell = &tape->cells.at[id];
        bool is_for_rerun = tape->can_rerun_later && (graph->values[id].flags & RECOUP_ARGUMENT);
        bool is_for_replay = cell->is_needed && cell->is_read && !cell->is_replayable;
        cell->is_reserve = rc_cell_is_held(cell) && (is_for_rerun || is_for_replay);
    }
}

void rc_tape_free_reserves(rc_tape *tape) {
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        rc_cell *cell = &tape->cells.at[id];
        if (!cell->is_reserve) continue;
        cell->is_reserve = false;
        if (tape->walk.graph && !tape->walk.slots[id].resident && !tape->walk.slots[id].stored)
            rc_cell_empty(tape, id);
    }
}
