#include "tape/replay.h"

#include "tape/cell.h"

enum { ON_STACK = 16 };

static recoup_status check_intact(rc_tape *tape, recoup_id value) {
    rc_cell_look_for_write(tape, value);
    if (!tape->cells.at[value].is_lost) return RECOUP_OK;
    return rc_fail(RECOUP_LOST,
                   "a tensor of %lld bytes that it is made from%s was changed in place",
                   (long long)tape->graph.values[value].bytes,
                   (tape->graph.values[value].flags & RECOUP_ARGUMENT) ? ", an argument," : "");
}

static void count_replay(const rc_tape *tape, recoup_id op, double began_seconds) {
    rc_costs *costs = &tape->device->costs;
    costs->replay_seconds += rc_now_seconds() - began_seconds;
    if (op < tape->graph.op_count) {
        costs->replay_flops += tape->graph.ops[op].flops;
        return;
    }
    for (recoup_id id = 0; id < tape->graph.op_count; id++)
        if (!rc_walk_skips(&tape->walk, id)) costs->replay_flops += tape->graph.ops[id].flops;
}

static recoup_status run_with(rc_tape *tape, const rc_walk_op *op, void **buffers,
                              bool *expendable) {
    const recoup_host *host = &tape->device->host;
    void **outputs = buffers + op->input_count;
    for (int32_t i = 0; i < op->input_count; i++) {
        RC_TRY(check_intact(tape, op->inputs[i]));
        buffers[i] = tape->cells.at[op->inputs[i]].place.buffer;
    }
    for (int32_t made = 0; made < op->output_count; made++) {
        if (!rc_walk_may_overwrite(&tape->walk, op->outputs[made])) continue;
        for (int32_t i = 0; i < op->input_count; i++)
            expendable[i] |= op->inputs[i] == tape->graph.values[op->outputs[made]].replaces;
    }
    recoup_replay replay = {.op = op->op == tape->graph.op_count ? RECOUP_RERUN : op->op,
                            .inputs = op->inputs,
                            .outputs = op->outputs,
                            .input_count = op->input_count,
                            .output_count = op->output_count,
                            .input_buffers = buffers,
                            .expendable = expendable,
                            .output_buffers = outputs};
    double began_seconds = rc_now_seconds();
    bool ran = host->run(tape->host_call, &replay);
    count_replay(tape, op->op, began_seconds);
    for (int32_t i = 0; ran && i < op->output_count; i++)
        ran = outputs[i] || !rc_walk_lacks(&tape->walk, op->outputs[i], op->op);
    for (int32_t i = 0; i < op->output_count; i++) {
        if (ran && rc_walk_lacks(&tape->walk, op->outputs[i], op->op)) {
            rc_cell_adopt(tape, op->outputs[i], outputs[i]);
            tape->cells.at[op->outputs[i]].is_lost = false;
        } else if (outputs[i]) {
            host->release(outputs[i]);
        }
    }
    if (ran) return RECOUP_OK;
    for (int32_t i = 0; i < op->input_count; i++)
        tape->cells.at[op->inputs[i]].is_lost |= expendable[i];
    return rc_fail(RECOUP_HOST, "the host could not replay operation %d", op->op);
}

static recoup_status run(void *tape, const rc_walk_op *op) {
    size_t count = (size_t)op->input_count + op->output_count;
    if (count <= ON_STACK) {
        void *buffers[ON_STACK] = {0};
        bool expendable[ON_STACK] = {0};
        return run_with(tape, op, buffers, expendable);
    }
    void **buffers = (void **)rc_calloc(count, sizeof *buffers);
    bool *expendable = rc_calloc(count, sizeof *expendable);
    recoup_status status =
        buffers && expendable ? run_with(tape, op, buffers, expendable) : rc_no_memory();
    rc_free((void *)buffers);
    rc_free(expendable);
    return status;
}

static recoup_status load(void *tape, recoup_id value) { return rc_cell_load(tape, value); }

static void release(void *context, recoup_id value) {
    rc_tape *tape = context;
    /* The walk assumes that the value is in a tier. If the offload failed, keep the only copy. */
    if (tape->walk.slots[value].stored && !tape->cells.at[value].place.parcel) return;
    if (!tape->cells.at[value].is_reserve) rc_cell_release(tape, value);
}

static void discard(void *context, recoup_id value) {
    rc_tape *tape = context;
    if (!tape->cells.at[value].is_reserve) rc_cell_empty(tape, value);
}

static void count_bytes(rc_tape *tape) {
    tape->bytes = (recoup_bytes){0};
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        const rc_cell *cell = &tape->cells.at[id];
        int64_t bytes = rc_own_bytes(&tape->graph.values[id]);
        if (cell->place.parcel)
            tape->bytes.offloaded_bytes += bytes;
        else if (cell->place.buffer)
            tape->bytes.kept_bytes += bytes;
        else if (cell->tickets)
            tape->bytes.recomputed_bytes += bytes;
    }
}

recoup_status rc_tape_rewalk(rc_tape *tape) {
    static const rc_walk_actions actions = {run, load, release, discard};
    if (!tape->walk.graph) RC_TRY(rc_walk_init(&tape->walk, &tape->graph, &actions, tape));
    uint8_t *fates = rc_tape_fates(tape);
    bool *dropped = rc_calloc(tape->graph.save_count, sizeof *dropped);
    bool allocated = fates && dropped;
    if (allocated) {
        for (recoup_id id = 0; id < tape->graph.save_count; id++)
            dropped[id] = !rc_tape_has_ticket(tape, id);
        tape->walk.retain = tape->phase == RC_RECORDING;
        rc_walk_start(&tape->walk, fates, tape->rerun && tape->phase != RC_RECORDING, dropped);
        count_bytes(tape);
    } else {
        rc_walk_clear(&tape->walk); /* the next restore tries again */
    }
    rc_free(fates);
    rc_free(dropped);
    return allocated ? RECOUP_OK : rc_no_memory();
}

recoup_status rc_tape_restore_early(rc_tape *tape, recoup_id value) {
    RC_TRY(rc_tape_rewalk(tape));
    recoup_status status = rc_walk_restore(&tape->walk, value);
    for (recoup_id id = 0; id < tape->graph.value_count; id++)
        if (tape->walk.slots[id].stored && id != value) release(tape, id);
    rc_walk_clear(&tape->walk);
    return status;
}

void rc_tape_evict(rc_tape *tape) {
    if (tape->phase != RC_RETAINED) return;
    for (recoup_id id = 0; id < tape->graph.save_count; id++) {
        rc_ticket *ticket = &tape->tickets.at[id];
        if (ticket->state == RC_TICKET_PUT_BACK)
            rc_walk_add_ticket(&tape->walk, tape->graph.saves[id].value);
        if (ticket->state != RC_TICKET_DROPPED) ticket->state = RC_TICKET_UNUSED;
    }
    rc_walk_evict(&tape->walk);
    tape->walk.retain = false;
    tape->phase = RC_WAITING;
}
