/* Forward: builds the graph and decides what to hold, as each thing is reported.
 *
 * A guide only makes this leaner or faster. Whatever it says, a value that is saved and cannot be
 * made from what is held is held itself, so no plan can lose one. */
#include "run/record.h"
#include "base/hash.h"
#include "graph/graph.h"
#include "run/cell.h"
#include "run/meter.h"

enum { NOT_YET = INT32_MAX };

static recoup_status check_recording(const recoup_tape *tape) {
    if (!tape->ended) return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "the tape has ended");
}

static recoup_status check_value(const recoup_tape *tape, recoup_id value) {
    if (value >= 0 && value < tape->graph.value_count &&
        !(tape->graph.values[value].flags & RECOUP_OVERWRITTEN))
        return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "value %d does not exist, or has been overwritten", value);
}

static bool is_guided(const recoup_tape *tape, recoup_id value) {
    return tape->guide.program && !tape->strayed && value < tape->guide.program->graph.value_count;
}

static bool reserve_values(recoup_tape *tape, size_t added) {
    size_t count = tape->graph.value_count + added;
    return RC_GRAPH_ROOM(tape, values, value_room, count) && RC_RESERVE(tape->cells, count) &&
           RC_RESERVE(tape->living, tape->living.count + added);
}

static recoup_id add_value(recoup_tape *tape, recoup_value value) {
    recoup_id id = tape->graph.value_count++;
    value.last_use_at = value.born_at;
    value.first_use_at = value.dies_at = NOT_YET;
    if (is_guided(tape, id) && value.maker == RECOUP_NONE)
        value.flags |= tape->guide.program->graph.values[id].flags & RECOUP_SHARED;
    tape->graph.values[id] = value;
    tape->cells.count++;
    tape->cells.at[id].again =
        is_guided(tape, id) && tape->guide.fates[id] == RECOUP_RECOMPUTE_EACH;
    if (tape->measured) tape->living.at[tape->living.count++] = id;
    tape->signature = rc_mix(tape->signature, (value.flags & RECOUP_ARGUMENT) + (value.maker * 2U));
    return id;
}

typedef enum use { PASSED_BY, REPLAYED_FROM, SAVED, SAVED_UNFINISHED } use;

static recoup_fate choose_fate(const recoup_tape *tape, recoup_id id, use how) {
    const recoup_value *value = &tape->graph.values[id];
    const rc_cell *cell = &tape->cells.at[id];
    bool guided = is_guided(tape, id);
    bool for_rerun = tape->may_rerun && (value->flags & RECOUP_ARGUMENT);
    if (how == PASSED_BY && !for_rerun) return RECOUP_RECOMPUTE;
    if (guided && rc_is_held(tape->guide.fates[id])) return tape->guide.fates[id];
    bool needed = how >= SAVED && !cell->makeable;
    if (!guided && !(tape->rerun && rc_rerun_makes(value)))
        needed |= value->maker == RECOUP_NONE || cell->favoured;
    if (!needed && !for_rerun) return RECOUP_RECOMPUTE;
    if (tape->rerun && rc_rerun_makes(value)) return RECOUP_KEEP; /* until the call ends */
    bool lean = tape->call.rule == RC_RULE_PLANNED && !tape->unseen;
    return !guided && (lean || rc_rule_offloads(tape->call.rule)) ? RECOUP_OFFLOAD : RECOUP_KEEP;
}

/* Until the call is over it is not known whether a source is needed, shared, or written to. */
static bool must_defer(const recoup_tape *tape, recoup_id id, use how) {
    if (how == SAVED_UNFINISHED || how == PASSED_BY) return true;
    if (tape->graph.values[id].flags & RECOUP_ARGUMENT)
        return !tape->planned ||
               !(tape->client->blocks[tape->call.measured.block].tried & rc_value_bit(id));
    return tape->cells.at[id].is_source && tape->wants_operations && !is_guided(tape, id);
}

/* Any plan may hold a shared argument at no cost. That is true only if the measurements include
 * it, whether or not this step's plan happens to hold it. */
static recoup_status anchor_if_shared(recoup_tape *tape, recoup_id id, void *tensor) {
    uint32_t both = RECOUP_ARGUMENT | RECOUP_SHARED;
    if (!tape->measured || tape->call.rule != RC_RULE_PLANNED ||
        (tape->graph.values[id].flags & both) != both)
        return RECOUP_OK;
    tape->cells.at[id].anchor = tape->ledger->host.hold(tape->host_call, tensor);
    if (tape->cells.at[id].anchor) return RECOUP_OK;
    return rc_fail(RECOUP_HOST, "the host could not hold a value");
}

static recoup_status touch(recoup_tape *tape, recoup_id id, void *tensor, use how) {
    recoup_value *value = &tape->graph.values[id];
    rc_cell *cell = &tape->cells.at[id];
    value->last_use_at = tape->graph.op_count;
    if (!cell->is_used && how != PASSED_BY) {
        value->first_use_at = tape->graph.op_count;
        cell->is_used = true;
        if (cell->deferred && !must_defer(tape, id, how)) rc_cell_offload(tape, id);
    }
    if (rc_cell_is_held(cell)) return RECOUP_OK;
    recoup_fate fate = choose_fate(tape, id, how);
    if (!rc_is_held(fate)) return RECOUP_OK;
    RC_TRY(rc_cell_hold(tape, id, tensor));
    if (fate != RECOUP_OFFLOAD || !tape->client->settings.tiers[0]) return RECOUP_OK;
    if (must_defer(tape, id, how))
        cell->deferred = true;
    else
        rc_cell_offload(tape, id);
    return RECOUP_OK;
}

recoup_status recoup_tape_source(recoup_tape *tape, void *tensor, int64_t bytes, uint32_t flags,
                                 recoup_id *value) {
    RC_TRY(check_recording(tape));
    if (bytes < 0 || bytes > RC_MAX_BYTES || (flags & ~(RECOUP_ARGUMENT | RECOUP_SHARED)))
        return rc_fail(RECOUP_INVALID, "a source's size or flags are out of range");
    if (!reserve_values(tape, 1)) return rc_no_memory();
    *value = add_value(tape, (recoup_value){.bytes = bytes,
                                            .maker = RECOUP_NONE,
                                            .replaces = RECOUP_NONE,
                                            .born_at = tape->graph.op_count,
                                            .flags = flags});
    tape->cells.at[*value].is_source = true;
    tape->cells.at[*value].came_shared = (flags & RECOUP_SHARED) != 0;
    RC_TRY(anchor_if_shared(tape, *value, tensor));
    return (flags & RECOUP_ARGUMENT) ? touch(tape, *value, tensor, PASSED_BY) : RECOUP_OK;
}

static bool may_be_replayed_from(const recoup_tape *tape, recoup_id value) {
    return tape->cells.at[value].is_read ||
           (tape->may_rerun && (tape->graph.values[value].flags & RECOUP_ARGUMENT));
}

void rc_record_let_go(recoup_tape *tape, recoup_id value) {
    if (!tape->cells.at[value].tickets && !may_be_replayed_from(tape, value))
        rc_cell_empty(tape, value);
}

/* Leaves the tape with the bytes as they were, if a replay may need them. */
static recoup_status prepare_for_write(recoup_tape *tape, const recoup_input *input) {
    rc_cell *cell = &tape->cells.at[input->value];
    if (!may_be_replayed_from(tape, input->value)) {
        rc_cell_empty(tape, input->value);
        return RECOUP_OK;
    }
    rc_cell_settle_out(tape, input->value);
    if (input->access == RECOUP_WROTE && rc_cell_is_held(cell) && !cell->dead) {
        cell->lost = !cell->makeable;
        if (cell->makeable) rc_cell_empty(tape, input->value);
        return RECOUP_OK;
    }
    return cell->buffer && !cell->dead ? rc_cell_copy(tape, input->value) : RECOUP_OK;
}

static recoup_status take_inputs(recoup_tape *tape, const recoup_input *inputs, size_t count) {
    tape->op_is_makeable = tape->op_is_replayable;
    for (size_t i = 0; i < count; i++) {
        recoup_id id = inputs[i].value;
        rc_cell *cell = &tape->cells.at[id];
        if (inputs[i].needs_grad) tape->graph.values[id].flags |= RECOUP_NEEDS_GRAD;
        if (inputs[i].access != RECOUP_WROTE)
            RC_TRY(touch(tape, id, inputs[i].tensor,
                         tape->op_is_replayable ? REPLAYED_FROM : PASSED_BY));
        cell->is_read |= tape->op_is_replayable && !tape->rerun;
        cell->is_written = inputs[i].access != RECOUP_READS;
        if (inputs[i].access != RECOUP_READS) RC_TRY(prepare_for_write(tape, &inputs[i]));
        tape->op_is_makeable &= !cell->lost && (cell->makeable || rc_cell_is_held(cell));
        tape->graph.edges[tape->graph.edge_count + i] = id;
        tape->signature = rc_mix(tape->signature, id);
    }
    return RECOUP_OK;
}

static void open_op(recoup_tape *tape, recoup_op_kind kind, size_t input_count) {
    recoup_graph *graph = &tape->graph;
    recoup_id id = graph->op_count++;
    graph->ops[id] = (recoup_op){.first_edge = graph->edge_count,
                                 .input_count = (int32_t)input_count,
                                 .kind = kind,
                                 .peak_bytes = id ? RC_NO_BYTES : tape->entry_peak_bytes};
    graph->edge_count += (int32_t)input_count;
    tape->signatures.at[id] = tape->signature;
    tape->signatures.count++;
    const rc_program *expected = tape->guide.program;
    if (expected && !tape->strayed)
        tape->strayed =
            id >= expected->graph.op_count || expected->signatures[id] != tape->signature;
    rc_meter_add_record(tape);
    if (tape->in_step && tape->ledger->outgoing.count)
        rc_transfers_advance(tape->ledger, rc_forward_moment(tape->place, id));
    rc_meter_resume(tape, RC_IN_OPERATION);
    if (tape->timed)
        tape->op_marks.at[tape->op_marks.count++] = (rc_marks){rc_mark(tape), RC_NO_MARK};
}

static bool reserve_op(recoup_tape *tape, size_t input_count) {
    size_t ops = tape->graph.op_count + 1;
    return RC_GRAPH_ROOM(tape, ops, op_room, ops) && RC_RESERVE(tape->signatures, ops) &&
           (!tape->timed || RC_RESERVE(tape->op_marks, ops)) &&
           RC_GRAPH_ROOM(tape, edges, edge_room, tape->graph.edge_count + input_count);
}

static void end_stretch(recoup_tape *tape) {
    if (!tape->measured) return;
    rc_meter_pause(tape->ledger);
    rc_meter_poll(tape);
}

static void stop_clock(recoup_tape *tape) {
    if (tape->op_marks.count) tape->op_marks.at[tape->op_marks.count - 1].until = rc_mark(tape);
}

recoup_status rc_record_point(recoup_tape *tape) {
    if (!reserve_op(tape, 0)) return rc_no_memory();
    if (!tape->wants_operations) stop_clock(tape);
    end_stretch(tape);
    open_op(tape, RECOUP_OP_OTHER, 0);
    return RECOUP_OK;
}

recoup_status recoup_tape_before(recoup_tape *tape, uint64_t name, recoup_op_kind kind,
                                 const recoup_input *inputs, size_t input_count, bool *replayable,
                                 recoup_id *op) {
    RC_TRY(check_recording(tape));
    if ((unsigned)kind > RECOUP_OP_DYNAMIC)
        return rc_fail(RECOUP_INVALID, "there is no kind of operation %d", (int)kind);
    for (size_t i = 0; i < input_count; i++) {
        RC_TRY(check_value(tape, inputs[i].value));
        if ((unsigned)inputs[i].access > RECOUP_WROTE)
            return rc_fail(RECOUP_INVALID, "there is no kind of access %d", (int)inputs[i].access);
        /* Holding the result costs no more than the copy that a replay would start from. */
        if (inputs[i].access != RECOUP_READS &&
            tape->graph.values[inputs[i].value].maker == RECOUP_NONE)
            *replayable = false;
    }
    if (!reserve_op(tape, input_count)) return rc_no_memory();
    end_stretch(tape);
    tape->op_is_replayable = *replayable;
    tape->signature = rc_mix(rc_mix(tape->signature, name), *replayable);
    RC_TRY(take_inputs(tape, inputs, input_count));
    *op = tape->graph.op_count;
    *replayable = tape->op_is_makeable && !tape->rerun;
    tape->op_is_makeable = *replayable;
    open_op(tape, kind, input_count);
    tape->op_is_open = true;
    return RECOUP_OK;
}

static recoup_status check_replaced(const recoup_tape *tape, recoup_id replaced, size_t place) {
    RC_TRY(check_value(tape, replaced));
    if (tape->cells.at[replaced].is_written) return RECOUP_OK;
    return rc_fail(RECOUP_INVALID,
                   "output %zu replaces value %d, which the operation was not said to write; "
                   "for a new storage, set `replaces` to RECOUP_NONE",
                   place, replaced);
}

/* As in plain training, tickets see a write to their storage; the host checks if it is allowed. */
static recoup_status supersede(recoup_tape *tape, const recoup_output *output) {
    rc_cell *old = &tape->cells.at[output->replaces];
    recoup_value *old_value = &tape->graph.values[output->replaces];
    old_value->flags |= RECOUP_OVERWRITTEN;
    old_value->dies_at = tape->graph.op_count - 1;
    old->dead = true;
    rc_cell_count(tape, output->replaces);
    if (!old->is_saved) return RECOUP_OK;
    for (recoup_id save = 0; save < tape->graph.save_count; save++)
        if (tape->graph.saves[save].value == output->replaces)
            tape->graph.saves[save].value = output->value;
    rc_cell *cell = &tape->cells.at[output->value];
    cell->is_saved = true;
    cell->tickets = old->tickets;
    old->is_saved = false;
    old->tickets = 0;
    return touch(tape, output->value, output->tensor, SAVED_UNFINISHED);
}

recoup_status recoup_tape_after(recoup_tape *tape, double flops, recoup_output *outputs,
                                size_t output_count) {
    RC_TRY(check_recording(tape));
    if (!tape->op_is_open) return rc_fail(RECOUP_INVALID, "no operation has been announced");
    tape->op_is_open = false;
    stop_clock(tape);
    recoup_graph *graph = &tape->graph;
    for (size_t i = 0; i < output_count; i++) {
        if (outputs[i].replaces != RECOUP_NONE)
            RC_TRY(check_replaced(tape, outputs[i].replaces, i));
        if (outputs[i].bytes < 0 || outputs[i].bytes > RC_MAX_BYTES)
            return rc_fail(RECOUP_INVALID, "an output's size is out of range");
    }
    if (!reserve_values(tape, output_count) ||
        !RC_GRAPH_ROOM(tape, edges, edge_room, graph->edge_count + output_count))
        return rc_no_memory();
    recoup_id id = graph->op_count - 1;
    recoup_op *op = &graph->ops[id];
    op->flops = flops > 0 ? flops : 0;
    if (tape->measured) op->workspace_bytes = rc_meter_read(tape->ledger);
    bool favoured = rc_rule_holds_outputs(tape->call.rule, op->kind, &tape->matmuls);
    for (size_t i = 0; i < output_count; i++) {
        recoup_output *output = &outputs[i];
        bool replayable = tape->op_is_replayable && !output->opaque;
        output->value = add_value(tape, (recoup_value){.bytes = output->bytes,
                                                       .maker = replayable ? id : RECOUP_NONE,
                                                       .replaces = output->replaces,
                                                       .born_at = id});
        graph->edges[graph->edge_count++] = output->value;
        op->output_count++;
        tape->cells.at[output->value].makeable = replayable && tape->op_is_makeable;
        tape->cells.at[output->value].favoured = favoured;
    }
    for (size_t i = 0; i < output_count; i++)
        if (outputs[i].replaces != RECOUP_NONE) RC_TRY(supersede(tape, &outputs[i]));
    return RECOUP_OK;
}

void recoup_tape_step_aside(recoup_tape *tape) {
    if (tape->measured && !tape->ended) rc_meter_pause(tape->ledger);
}

recoup_status recoup_tape_save(recoup_tape *tape, recoup_id value, void *tensor,
                               recoup_id *ticket) {
    RC_TRY(check_recording(tape));
    RC_TRY(check_value(tape, value));
    recoup_graph *graph = &tape->graph;
    size_t count = graph->save_count + 1;
    if (!RC_GRAPH_ROOM(tape, saves, save_room, count) || !RC_RESERVE(tape->tickets, count))
        return rc_no_memory();
    tape->signature = rc_mix(tape->signature, ~(uint64_t)value);
    int32_t point = graph->op_count;
    RC_TRY(touch(tape, value, tensor, SAVED));
    if (!tape->wants_operations && !tape->unseen) RC_TRY(rc_record_point(tape));
    *ticket = graph->save_count++;
    graph->saves[*ticket] = (recoup_save){value, point};
    tape->tickets.count++;
    tape->cells.at[value].tickets++;
    tape->cells.at[value].is_saved = true;
    tape->live_tickets++;
    rc_meter_add_record(tape);
    return RECOUP_OK;
}
