/* Backward: serves tickets, by walking the tape with the host's callbacks. */
#include "graph/graph.h"
#include "run/cell.h"
#include "run/meter.h"
#include "run/record.h"
#include "run/step.h"

enum { ON_STACK = 16 };

static recoup_status check_intact(recoup_tape *tape, recoup_id value) {
    rc_cell *cell = &tape->cells.at[value];
    const recoup_host *host = &tape->ledger->host;
    if (tape->ended && host->is_changed && host->is_changed(cell->buffer)) {
        cell->lost = true;
        rc_tape_note_rewritten(tape, value);
    }
    if (!cell->lost) return RECOUP_OK;
    return rc_fail(RECOUP_LOST,
                   "a tensor of %lld bytes that it is made from%s was changed in place",
                   (long long)tape->graph.values[value].bytes,
                   (tape->graph.values[value].flags & RECOUP_ARGUMENT) ? ", an argument," : "");
}

static void note_replay(recoup_tape *tape, recoup_id op, double began_seconds) {
    rc_step_state *step = &tape->ledger->step;
    bool whole = op == tape->graph.op_count;
    for (recoup_id id = whole ? 0 : op; id < (whole ? op : op + 1); id++)
        step->replay_flops += tape->graph.ops[id].flops;
    step->replay_seconds += rc_now_seconds() - began_seconds;
}

static recoup_status run_with(recoup_tape *tape, const rc_step *step, void **buffers,
                              bool *expendable) {
    const recoup_host *host = &tape->ledger->host;
    void **outputs = buffers + step->input_count;
    for (int32_t i = 0; i < step->input_count; i++) {
        RC_TRY(check_intact(tape, step->inputs[i]));
        buffers[i] = tape->cells.at[step->inputs[i]].buffer;
    }
    for (int32_t made = 0; made < step->output_count; made++) {
        if (!rc_walk_may_overwrite(&tape->walk, step->outputs[made])) continue;
        for (int32_t i = 0; i < step->input_count; i++)
            expendable[i] |= step->inputs[i] == tape->graph.values[step->outputs[made]].replaces;
    }
    recoup_replay replay = {.op = step->op == tape->graph.op_count ? RECOUP_RERUN : step->op,
                            .inputs = step->inputs,
                            .outputs = step->outputs,
                            .input_count = step->input_count,
                            .output_count = step->output_count,
                            .input_buffers = buffers,
                            .expendable = expendable,
                            .output_buffers = outputs};
    double began_seconds = rc_now_seconds();
    bool ran = host->run(tape->host_call, &replay);
    note_replay(tape, step->op, began_seconds);
    for (int32_t i = 0; ran && i < step->output_count; i++)
        ran = outputs[i] || !rc_walk_lacks(&tape->walk, step->outputs[i], step->op);
    for (int32_t i = 0; i < step->output_count; i++) {
        if (ran && rc_walk_lacks(&tape->walk, step->outputs[i], step->op)) {
            rc_cell_adopt(tape, step->outputs[i], outputs[i]);
            tape->cells.at[step->outputs[i]].lost = false;
        } else if (outputs[i]) {
            host->release(outputs[i]);
        }
    }
    if (ran) return RECOUP_OK;
    for (int32_t i = 0; i < step->input_count; i++)
        tape->cells.at[step->inputs[i]].lost |= expendable[i];
    return rc_fail(RECOUP_HOST, "the host could not replay operation %d", step->op);
}

static recoup_status run(void *context, const rc_step *step) {
    size_t count = (size_t)step->input_count + step->output_count;
    if (count <= ON_STACK) {
        void *buffers[ON_STACK] = {0};
        bool expendable[ON_STACK] = {0};
        return run_with(context, step, buffers, expendable);
    }
    void **buffers = (void **)rc_calloc(count, sizeof *buffers);
    bool *expendable = rc_calloc(count, sizeof *expendable);
    recoup_status status =
        buffers && expendable ? run_with(context, step, buffers, expendable) : rc_no_memory();
    rc_free((void *)buffers);
    rc_free(expendable);
    return status;
}

static recoup_status load(void *context, recoup_id value) { return rc_cell_load(context, value); }

static void release(void *context, recoup_id value) {
    const recoup_tape *tape = context;
    /* After a failed write, the buffer is all that stands behind the walk's stored value. */
    if (tape->walk.slots[value].stored && !tape->cells.at[value].parcel) return;
    rc_cell_release(context, value);
}

static void discard(void *context, recoup_id value) { rc_cell_empty(context, value); }

const rc_walk_actions rc_tape_actions = {run, load, release, discard};

void rc_tape_evict(recoup_tape *tape) {
    if (tape->retired || !tape->walk.graph || !tape->walk.retain) return;
    for (size_t i = 0; i < tape->tickets.count; i++) tape->tickets.at[i].pinned = false;
    rc_walk_evict(&tape->walk);
}

void rc_tape_revisit(recoup_ledger *ledger, recoup_tape *next) {
    if (ledger->revisited && ledger->revisited != next) rc_tape_evict(ledger->revisited);
    ledger->revisited = next;
}

static bool is_ticket(const recoup_tape *tape, recoup_id ticket) {
    return ticket >= 0 && ticket < tape->graph.save_count && !tape->tickets.at[ticket].dropped;
}

recoup_id recoup_ticket_value(const recoup_tape *tape, recoup_id ticket) {
    return is_ticket(tape, ticket) ? tape->graph.saves[ticket].value : RECOUP_NONE;
}

bool recoup_ticket_needs_replay(const recoup_tape *tape, recoup_id ticket) {
    return is_ticket(tape, ticket) &&
           !rc_cell_is_held(&tape->cells.at[tape->graph.saves[ticket].value]);
}

/* Returns whether the event is on record. Running out of memory here only costs the profile. */
static bool note_event(recoup_tape *tape, recoup_id ticket, recoup_event_kind kind) {
    recoup_graph *graph = &tape->graph;
    tape->events_seen++;
    if (!tape->measured) return false;
    size_t count = graph->event_count + 1;
    if (!RC_GRAPH_ROOM(tape, events, event_room, count) ||
        (tape->timed && !RC_RESERVE(tape->event_marks, count))) {
        tape->ledger->step.spoiled = true;
        return false;
    }
    graph->events[graph->event_count++] = (recoup_event){ticket, kind, 0, 0, 0};
    if (tape->timed)
        tape->event_marks.at[tape->event_marks.count++] = (rc_marks){RC_NO_MARK, RC_NO_MARK};
    return true;
}

static void stop_event_clock(recoup_tape *tape) {
    if (!tape || !tape->event_marks.count) return;
    rc_marks *marks = &tape->event_marks.at[tape->event_marks.count - 1];
    if (marks->from != RC_NO_MARK && marks->until == RC_NO_MARK) marks->until = rc_mark(tape);
}

static void resume_after_event(recoup_tape *tape, bool on_record, int64_t level_bytes) {
    if (!on_record || !tape->in_step) return;
    recoup_event *event = &tape->graph.events[tape->graph.event_count - 1];
    event->level_bytes = level_bytes;
    event->peak_bytes = RC_NO_BYTES;
    rc_meter_resume(tape, RC_IN_EVENT);
    if (tape->timed) tape->event_marks.at[tape->event_marks.count - 1].from = rc_mark(tape);
}

static recoup_status serve(recoup_tape *tape, recoup_id ticket, bool retain) {
    RC_TRY(rc_tape_end_watch(tape));
    if (!tape->walk.graph) RC_TRY(rc_tape_rewalk(tape));
    if (tape->walk.retain && !retain) rc_tape_evict(tape);
    /* Once a pass has freed what its replays came from, their results have to stay. */
    tape->consumed |= !retain;
    tape->walk.retain = !tape->consumed;
    tape->used = true;
    if (tape->tickets.at[ticket].pinned) return RECOUP_OK;
    RC_TRY(rc_walk_restore(&tape->walk, tape->graph.saves[ticket].value));
    tape->tickets.at[ticket].pinned = true;
    return RECOUP_OK;
}

static recoup_status serve_in_step(recoup_tape *tape, recoup_id ticket, bool retain) {
    recoup_ledger *ledger = tape->ledger;
    rc_step_state *step = &ledger->step;
    stop_event_clock(step->current);
    rc_meter_pause(ledger);
    if (step->current != tape) RC_TRY(rc_step_turn_to(tape));
    if (retain) tape->graph.flags |= RECOUP_RETAINED;
    int64_t level_bytes = step->meter.level_bytes;
    rc_moment now = rc_backward_moment(tape->place, tape->events_seen);
    bool on_record = note_event(tape, ticket, RECOUP_EVENT_USE);
    rc_transfers_advance(ledger, now);
    recoup_status status = serve(tape, ticket, retain);
    step->spoiled |= status != RECOUP_OK;
    resume_after_event(tape, on_record, level_bytes);
    return status;
}

/* The block differentiates something while it is still running. What comes back stays until the
 * tape ends. */
static recoup_status serve_while_recording(recoup_tape *tape, recoup_id value) {
    RC_TRY(rc_tape_rewalk(tape));
    recoup_status status = rc_walk_restore(&tape->walk, value);
    for (recoup_id id = 0; id < tape->graph.value_count; id++)
        if (tape->walk.slots[id].stored && id != value) release(tape, id);
    rc_walk_clear(&tape->walk);
    return status;
}

recoup_status recoup_ticket_restore(recoup_tape *tape, recoup_id ticket, bool retain,
                                    void **buffer) {
    if (!is_ticket(tape, ticket)) return rc_fail(RECOUP_INVALID, "there is no ticket %d", ticket);
    recoup_id value = tape->graph.saves[ticket].value;
    if (tape->ended) rc_tape_revisit(tape->ledger, tape->in_step ? NULL : tape);
    if (!tape->ended)
        RC_TRY(serve_while_recording(tape, value));
    else if (tape->in_step)
        RC_TRY(serve_in_step(tape, ticket, retain));
    else
        RC_TRY(serve(tape, ticket, retain));
    if (tape->cells.at[value].lost)
        return rc_fail(RECOUP_LOST, "it was changed in place while it was being offloaded");
    *buffer = tape->cells.at[value].buffer;
    return RECOUP_OK;
}

void recoup_ticket_drop(recoup_tape *tape, recoup_id ticket) {
    if (!is_ticket(tape, ticket)) return;
    recoup_ledger *ledger = tape->ledger;
    rc_step_state *step = &ledger->step;
    bool is_event = tape->in_step && step->current == tape;
    recoup_tape *watched = step->open ? step->meter.tape : NULL;
    rc_stretch stretch = step->meter.stretch;
    if (is_event) stop_event_clock(tape);
    if (tape->in_step) rc_meter_pause(ledger);
    int64_t level_bytes = step->meter.level_bytes;
    rc_moment now = rc_backward_moment(tape->place, tape->events_seen);
    bool on_record = is_event && note_event(tape, ticket, RECOUP_EVENT_DROP);
    if (tape->in_step && !tape->used) note_event(tape, ticket, RECOUP_EVENT_EARLY_DROP);

    recoup_id value = tape->graph.saves[ticket].value;
    rc_ticket *state = &tape->tickets.at[ticket];
    if (tape->walk.graph) {
        if (state->pinned) rc_walk_unpin(&tape->walk, value);
        rc_walk_drop_ticket(&tape->walk, value);
    }
    *state = (rc_ticket){.dropped = true};
    tape->cells.at[value].tickets--;
    tape->live_tickets--;
    if (!tape->ended) rc_record_let_go(tape, value);
    bool in_step = tape->in_step;
    rc_tape_retire_if_done(tape); /* frees the tape, unless the step holds it */
    if (is_event) {
        rc_transfers_advance(ledger, now);
        resume_after_event(tape, on_record, level_bytes);
    } else if (in_step && watched && stretch != RC_UNWATCHED) {
        rc_meter_resume(watched, stretch);
    }
}
