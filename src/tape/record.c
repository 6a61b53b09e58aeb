/* A guide only saves memory or time. Whatever the guide says, a saved value that cannot be replayed
 * from held values is held itself, so no plan can lose a saved value. */
#include "tape/record.h"

#include "base/hash.h"
#include "tape/cell.h"

enum { NOT_YET = INT32_MAX };

static recoup_status check_recording(const rc_tape *tape) {
    return tape->phase == RC_RECORDING ? RECOUP_OK : rc_fail(RECOUP_INVALID, "the tape has ended");
}

static recoup_status check_value(const rc_tape *tape, recoup_id value) {
    if (value >= 0 && value < tape->graph.value_count &&
        !(tape->graph.values[value].flags & RECOUP_OVERWRITTEN))
        return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "value %d does not exist, or has been overwritten", value);
}

static bool reserve_values(rc_tape *tape, size_t added) {
    size_t count = tape->graph.value_count + added;
    return RC_GRAPH_ROOM(tape, values, value_room, count) && RC_RESERVE(tape->cells, count) &&
           RC_RESERVE(tape->living, tape->living.count + added);
}

static recoup_id add_value(rc_tape *tape, recoup_value value) {
    recoup_id id = tape->graph.value_count++;
    bool is_guided = rc_tape_is_guided(tape, id);
    value.last_use_at = value.born_at;
    value.first_use_at = value.dies_at = NOT_YET;
    /* A value found shared in one call of a program is assumed shared in all. That is right for
     * text embeddings, but not for the first argument, the hidden state, which only a few blocks
     * share. */
    bool is_hidden_state = id == 0 && (value.flags & RECOUP_ARGUMENT);
    if (is_hidden_state && (value.flags & RECOUP_SHARED))
        tape->signature = rc_mix(tape->signature, RECOUP_SHARED);
    if (is_guided && value.maker == RECOUP_NONE && !is_hidden_state)
        value.flags |= tape->guide.program->graph.values[id].flags & RECOUP_SHARED;
    tape->graph.values[id] = value;
    tape->cells.count++;
    tape->largest_bytes = RC_MAX(tape->largest_bytes, value.bytes);
    tape->cells.at[id].is_remade_each_use =
        is_guided && tape->guide.fates[id] == RECOUP_RECOMPUTE_EACH;
    if (tape->is_measured) tape->living.at[tape->living.count++] = id;
    tape->signature = rc_mix(tape->signature, (value.flags & RECOUP_ARGUMENT) + (value.maker * 2U));
    return id;
}

/* What the model's code is doing with a value, at a moment when the tape could hold it. */
typedef enum use {
    PASSED,          /* to the block, or to an operation that is never replayed */
    READ_FOR_REPLAY, /* by an operation that may be replayed */
    SAVED,
    SAVED_UNFINISHED, /* written in place after it was saved, and may be written to again */
} use;

static bool holds_as_reserve(const rc_tape *tape, const recoup_value *value) {
    if (tape->rule != RC_RULE_PLANNED || value->maker != RECOUP_NONE) return false;
    return tape->holding == RC_HOLDS_GUIDE_AND_RESERVES || tape->holding == RC_HOLDS_SAVED;
}

static recoup_fate choose_fate(const rc_tape *tape, recoup_id id, use how) {
    const recoup_value *value = &tape->graph.values[id];
    const rc_cell *cell = &tape->cells.at[id];
    bool is_guided = rc_tape_is_guided(tape, id) && tape->holding != RC_HOLDS_LEAST;
    bool keeps_saved = tape->holding == RC_HOLDS_SAVED;
    bool is_for_rerun = tape->may_rerun && (value->flags & RECOUP_ARGUMENT);
    bool is_made_by_rerun = tape->rerun && rc_rerun_makes(value);
    if (how == PASSED && !is_for_rerun) return RECOUP_RECOMPUTE;
    if (is_guided && rc_is_held(tape->guide.fates[id])) return tape->guide.fates[id];
    bool is_needed = how >= SAVED && !cell->is_replayable;
    if (!is_guided && !is_made_by_rerun)
        is_needed |=
            value->maker == RECOUP_NONE || cell->is_held_by_rule || (keeps_saved && how >= SAVED);
    if (!is_needed && !is_for_rerun && (tape->rerun || !holds_as_reserve(tape, value)))
        return RECOUP_RECOMPUTE;
    if (is_made_by_rerun) return RECOUP_KEEP; /* until the call ends */
    bool is_lean = tape->rule == RC_RULE_PLANNED && !tape->is_untaped && !keeps_saved;
    return !is_guided && (is_lean || rc_rule_offloads(tape->rule)) ? RECOUP_OFFLOAD : RECOUP_KEEP;
}

/* Until the call is over, it is not known whether a source (a value that no recorded operation
 * made) is needed, shared, or written to. */
static bool must_offload_later(const rc_tape *tape, recoup_id id, use how) {
    if (how == SAVED_UNFINISHED || how == PASSED) return true;
    uint64_t left_alone = tape->writes->watched & ~tape->writes->written;
    if (tape->graph.values[id].flags & RECOUP_ARGUMENT)
        return !tape->is_planned || !(left_alone & rc_value_bit(id));
    return tape->cells.at[id].is_source && tape->wants_operations && !rc_tape_is_guided(tape, id);
}

/* Plans assume that holding a shared argument is free. That is true only if the measured memory
 * includes the argument, so a measured call keeps it alive, whatever this step's plan holds. */
static recoup_status anchor_if_shared(rc_tape *tape, recoup_id id, void *tensor) {
    uint32_t both = RECOUP_ARGUMENT | RECOUP_SHARED;
    if (!tape->is_measured || tape->rule != RC_RULE_PLANNED ||
        (tape->graph.values[id].flags & both) != both)
        return RECOUP_OK;
    tape->cells.at[id].anchor = tape->device->host.hold(tape->host_call, tensor);
    if (tape->cells.at[id].anchor) return RECOUP_OK;
    return rc_fail(RECOUP_HOST, "the host could not hold a value");
}

/* Notes the use, and holds or offloads the value if its fate says so. */
static recoup_status use_value(rc_tape *tape, recoup_id id, void *tensor, use how) {
    recoup_value *value = &tape->graph.values[id];
    rc_cell *cell = &tape->cells.at[id];
    value->last_use_at = tape->graph.op_count;
    if (!cell->is_used && how != PASSED) {
        value->first_use_at = tape->graph.op_count;
        cell->is_used = true;
        if (cell->is_offloaded_later && !must_offload_later(tape, id, how))
            rc_cell_offload(tape, id);
    }
    if (rc_cell_is_held(cell)) return RECOUP_OK;
    recoup_fate fate = choose_fate(tape, id, how);
    if (!rc_is_held(fate)) return RECOUP_OK;
    RC_TRY(rc_cell_hold(tape, id, tensor));
    if (fate != RECOUP_OFFLOAD || !tape->tiers->at[0]) return RECOUP_OK;
    if (must_offload_later(tape, id, how))
        cell->is_offloaded_later = true;
    else
        rc_cell_offload(tape, id);
    return RECOUP_OK;
}

recoup_status rc_record_source(rc_tape *tape, void *tensor, int64_t bytes, uint32_t flags,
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
    return (flags & RECOUP_ARGUMENT) ? use_value(tape, *value, tensor, PASSED) : RECOUP_OK;
}

static bool may_be_replayed_from(const rc_tape *tape, recoup_id value) {
    return tape->cells.at[value].is_read ||
           (tape->may_rerun && (tape->graph.values[value].flags & RECOUP_ARGUMENT));
}

void rc_record_let_go(rc_tape *tape, recoup_id value) {
    if (!tape->cells.at[value].tickets && !may_be_replayed_from(tape, value) &&
        !rc_tape_hands_to_rerun(tape, value))
        rc_cell_empty(tape, value);
}

/* Before an in-place write, preserves the old bytes if a replay may need them. */
static recoup_status prepare_for_write(rc_tape *tape, const recoup_input *input) {
    rc_cell *cell = &tape->cells.at[input->value];
    if (!may_be_replayed_from(tape, input->value)) {
        rc_cell_empty(tape, input->value);
        return RECOUP_OK;
    }
    rc_cell_settle_out(tape, input->value);
    if (!rc_cell_is_held(cell) || cell->is_ours_alone) return RECOUP_OK;
    if (input->access == RECOUP_WRITES)
        return cell->place.buffer ? rc_cell_copy(tape, input->value) : RECOUP_OK;
    cell->is_lost = !cell->is_replayable;
    if (cell->is_replayable) rc_cell_empty(tape, input->value);
    return RECOUP_OK;
}

static recoup_status take_inputs(rc_tape *tape, const recoup_input *inputs, size_t count) {
    bool is_repeatable = tape->op.is_repeatable;
    tape->op.is_replayable = is_repeatable && !tape->rerun;
    for (size_t i = 0; i < count; i++) {
        recoup_id id = inputs[i].value;
        rc_cell *cell = &tape->cells.at[id];
        if (inputs[i].needs_grad) tape->graph.values[id].flags |= RECOUP_NEEDS_GRAD;
        if (inputs[i].access != RECOUP_WROTE)
            RC_TRY(use_value(tape, id, inputs[i].tensor, is_repeatable ? READ_FOR_REPLAY : PASSED));
        cell->is_read |= is_repeatable && !tape->rerun;
        cell->is_written = inputs[i].access != RECOUP_READS;
        if (cell->is_written) RC_TRY(prepare_for_write(tape, &inputs[i]));
        tape->op.is_replayable &= !cell->is_lost && (cell->is_replayable || rc_cell_is_held(cell));
    }
    return RECOUP_OK;
}

static bool reserve_op(rc_tape *tape, size_t input_count) {
    size_t ops = tape->graph.op_count + 1;
    return RC_GRAPH_ROOM(tape, ops, op_room, ops) && RC_RESERVE(tape->signatures, ops) &&
           RC_GRAPH_ROOM(tape, edges, edge_room, tape->graph.edge_count + input_count);
}

static void add_op(rc_tape *tape, recoup_op_kind kind, const recoup_input *inputs, size_t count) {
    recoup_graph *graph = &tape->graph;
    recoup_id id = graph->op_count++;
    graph->ops[id] = (recoup_op){.first_edge = graph->edge_count,
                                 .input_count = (int32_t)count,
                                 .kind = kind,
                                 .peak_bytes = RC_NO_BYTES};
    for (size_t i = 0; i < count; i++) {
        graph->edges[graph->edge_count++] = inputs[i].value;
        tape->signature = rc_mix(tape->signature, inputs[i].value);
    }
    tape->signatures.at[tape->signatures.count++] = tape->signature;
    const rc_program *expected = tape->guide.program;
    if (expected && !tape->has_strayed)
        tape->has_strayed =
            id >= expected->graph.op_count || expected->signatures[id] != tape->signature;
}

recoup_status rc_record_point(rc_tape *tape) {
    if (!reserve_op(tape, 0)) return rc_no_memory();
    add_op(tape, RECOUP_OP_OTHER, NULL, 0);
    return RECOUP_OK;
}

recoup_status rc_record_before(rc_tape *tape, uint64_t name, recoup_op_kind kind,
                               const recoup_input *inputs, size_t input_count, bool *replayable) {
    RC_TRY(check_recording(tape));
    if ((unsigned)kind > RECOUP_OP_DYNAMIC)
        return rc_fail(RECOUP_INVALID, "there is no kind of operation %d", (int)kind);
    for (size_t i = 0; i < input_count; i++) {
        RC_TRY(check_value(tape, inputs[i].value));
        if ((unsigned)inputs[i].access > RECOUP_WROTE)
            return rc_fail(RECOUP_INVALID, "there is no kind of access %d", (int)inputs[i].access);
        /* A write to an opaque value is not replayed: the replay would need a copy of the old
         * value, which is as large as the result. */
        if (inputs[i].access != RECOUP_READS &&
            tape->graph.values[inputs[i].value].maker == RECOUP_NONE)
            *replayable = false;
    }
    if (!reserve_op(tape, input_count)) return rc_no_memory();
    *replayable &= rc_rule_recomputes(tape->rule);
    tape->op.is_repeatable = *replayable;
    RC_TRY(take_inputs(tape, inputs, input_count));
    tape->signature = rc_mix(rc_mix(tape->signature, name), *replayable);
    add_op(tape, kind, inputs, input_count);
    *replayable = tape->op.is_replayable;
    tape->op.is_open = true;
    return RECOUP_OK;
}

static recoup_status check_output(const rc_tape *tape, const recoup_output *output, size_t index) {
    if (output->bytes < 0 || output->bytes > RC_MAX_BYTES)
        return rc_fail(RECOUP_INVALID, "an output's size is out of range");
    if (output->replaces == RECOUP_NONE) return RECOUP_OK;
    RC_TRY(check_value(tape, output->replaces));
    if (tape->cells.at[output->replaces].is_written) return RECOUP_OK;
    return rc_fail(RECOUP_INVALID,
                   "output %zu replaces value %d, which the operation was not said to write; "
                   "for a new storage, set `replaces` to RECOUP_NONE",
                   index, output->replaces);
}

/* As in plain training, tickets see a write to their storage; the host checks if it is allowed. */
static recoup_status note_overwritten(rc_tape *tape, const recoup_output *output) {
    rc_cell *old = &tape->cells.at[output->replaces];
    recoup_value *old_value = &tape->graph.values[output->replaces];
    old_value->flags |= RECOUP_OVERWRITTEN;
    old_value->dies_at = tape->graph.op_count - 1;
    old->is_ours_alone = true;
    rc_cell_count(tape, output->replaces);
    if (!old->is_saved) return RECOUP_OK;
    for (recoup_id save = 0; save < tape->graph.save_count; save++)
        if (tape->graph.saves[save].value == output->replaces)
            tape->graph.saves[save].value = output->value;
    rc_cell *cell = &tape->cells.at[output->value];
    cell->is_saved = true;
    cell->tickets = old->tickets;
    cell->host_tickets = old->host_tickets;
    old->is_saved = false;
    old->tickets = old->host_tickets = 0;
    return use_value(tape, output->value, output->tensor, SAVED_UNFINISHED);
}

recoup_status rc_record_after(rc_tape *tape, double flops, recoup_output *outputs,
                              size_t output_count) {
    RC_TRY(check_recording(tape));
    if (!tape->op.is_open) return rc_fail(RECOUP_INVALID, "no operation has been announced");
    tape->op.is_open = false;
    recoup_graph *graph = &tape->graph;
    for (size_t i = 0; i < output_count; i++) RC_TRY(check_output(tape, &outputs[i], i));
    if (!reserve_values(tape, output_count) ||
        !RC_GRAPH_ROOM(tape, edges, edge_room, graph->edge_count + output_count))
        return rc_no_memory();
    recoup_id id = graph->op_count - 1;
    recoup_op *op = &graph->ops[id];
    op->flops = flops > 0 ? flops : 0;
    bool is_held_by_rule = rc_rule_holds_outputs(tape->rule, op->kind, &tape->matmuls);
    for (size_t i = 0; i < output_count; i++) {
        recoup_output *output = &outputs[i];
        bool is_repeatable = tape->op.is_repeatable && !output->opaque;
        output->value =
            add_value(tape, (recoup_value){.bytes = output->bytes,
                                           .maker = is_repeatable ? id : RECOUP_NONE,
                                           .replaces = output->replaces,
                                           .born_at = id,
                                           .flags = output->reusable ? RECOUP_REUSABLE : 0});
        graph->edges[graph->edge_count++] = output->value;
        op->output_count++;
        tape->cells.at[output->value].is_replayable = is_repeatable && tape->op.is_replayable;
        tape->cells.at[output->value].is_held_by_rule = is_held_by_rule;
    }
    for (size_t i = 0; i < output_count; i++) {
        const recoup_output *output = &outputs[i];
        if (output->replaces != RECOUP_NONE) RC_TRY(note_overwritten(tape, output));
        if (output->reusable && rc_tape_hands_to_rerun(tape, output->value))
            RC_TRY(use_value(tape, output->value, output->tensor, SAVED));
    }
    return RECOUP_OK;
}

recoup_status rc_record_save(rc_tape *tape, recoup_id value, void *tensor, bool is_hosts,
                             recoup_id *ticket) {
    RC_TRY(check_recording(tape));
    RC_TRY(check_value(tape, value));
    recoup_graph *graph = &tape->graph;
    size_t count = graph->save_count + 1;
    if (!RC_GRAPH_ROOM(tape, saves, save_room, count) || !RC_RESERVE(tape->tickets, count))
        return rc_no_memory();
    RC_TRY(use_value(tape, value, tensor, SAVED));
    tape->signature = rc_mix(tape->signature, ~(uint64_t)value);
    *ticket = graph->save_count++;
    graph->saves[*ticket] = (recoup_save){value, graph->op_count};
    tape->tickets.at[tape->tickets.count++] = (rc_ticket){.is_hosts = is_hosts};
    tape->cells.at[value].tickets++;
    tape->cells.at[value].host_tickets += is_hosts;
    tape->cells.at[value].is_saved = true;
    tape->live_tickets++;
    return RECOUP_OK;
}
