#include "step/measure.h"

#include "tape/cell.h"

/* The share of the tensor library's bookkeeping memory (`record_bytes`) that is freed with the
 * tape. The rest is autograd's nodes, which outlive backward. */
#define TAPES_SHARE_OF_RECORDS 0.4

/* A kernel's workspace is taken to be at most this many times the largest value of its block. */
enum { WORKSPACE_IN_VALUES = 4 };

static int64_t *peak_of(rc_step_state *step, rc_stretch stretch) {
    if (stretch.kind == RC_LEAD_IN) return &step->lead_in_bytes;
    recoup_tape *call = stretch.call;
    recoup_graph *graph = &call->tape.graph;
    if (stretch.kind == RC_AFTER_FORWARD) return &call->info.measured.after_forward_bytes;
    if (stretch.kind == RC_IN_EVENT) return &graph->events[graph->event_count - 1].peak_bytes;
    return graph->op_count ? &graph->ops[graph->op_count - 1].peak_bytes : &call->entry_peak_bytes;
}

rc_stretch rc_measure_pause(recoup_ledger *ledger) {
    rc_step_state *step = &ledger->step;
    rc_stretch stretch = step->stretch;
    if (stretch.kind == RC_UNFILED) return stretch;
    int64_t *filed_bytes = peak_of(step, stretch);
    int64_t peak_bytes = rc_meter_pause(&step->meter);
    *filed_bytes = RC_MAX(*filed_bytes, peak_bytes);
    step->stretch = (rc_stretch){RC_UNFILED, NULL};
    return stretch;
}

void rc_measure_resume(rc_stretch stretch) {
    if (!stretch.call || !stretch.call->tape.is_measured) return;
    rc_step_state *step = &stretch.call->ledger->step;
    rc_measure_pause(stretch.call->ledger);
    rc_meter_resume(&step->meter);
    step->stretch = stretch;
}

void rc_measure_poll(recoup_ledger *ledger) {
    for (size_t i = 0; i < ledger->step.calls.count; i++) {
        rc_tape *tape = &ledger->step.calls.at[i]->tape;
        if (tape->phase != RC_RECORDING && tape->living.count) rc_tape_poll(tape);
    }
}

void rc_measure_add_record(recoup_tape *call) {
    if (!rc_is_in_step(call)) return;
    int64_t bytes = call->ledger->device.traits.record_bytes;
    call->tape.meter->record_bytes += bytes;
    call->record_bytes += (int64_t)((double)bytes * TAPES_SHARE_OF_RECORDS);
}

static void find_plausible(rc_meter *meter, int64_t bytes) {
    meter->plausible_bytes = RC_MAX(meter->plausible_bytes, bytes);
}

void rc_measure_note_saved(const recoup_tape *call) {
    const rc_tape *tape = &call->tape;
    find_plausible(tape->meter, WORKSPACE_IN_VALUES * tape->largest_bytes);
    find_plausible(tape->meter, tape->bytes.kept_bytes + tape->bytes.recomputed_bytes +
                                    tape->bytes.offloaded_bytes);
}

static int32_t mark(const recoup_tape *call) {
    const rc_device *device = &call->ledger->device;
    return rc_clock_mark(device->clock, rc_device_stream(device));
}

/* Returns false if the call is not timed. Its timing stops if the list cannot grow. */
static bool add_interval(recoup_tape *call, rc_intervals *intervals) {
    call->is_timed = call->is_timed && RC_PUSH(*intervals, (rc_interval){RC_NO_MARK, RC_NO_MARK});
    return call->is_timed;
}

static void end_interval(const recoup_tape *call, rc_intervals *intervals) {
    if (!call->is_timed || !intervals->count) return;
    rc_interval *last = &intervals->at[intervals->count - 1];
    if (last->from != RC_NO_MARK && last->until == RC_NO_MARK) last->until = mark(call);
}

void rc_measure_before_op(recoup_tape *call) {
    if (!call->tape.is_measured || call->tape.phase != RC_RECORDING) return;
    end_interval(call, &call->marks.ops);
    rc_measure_pause(call->ledger);
    rc_tape_poll(&call->tape);
}

void rc_measure_begin_op(recoup_tape *call) {
    recoup_graph *graph = &call->tape.graph;
    if (graph->op_count == 1) graph->ops[0].peak_bytes = call->entry_peak_bytes;
    rc_measure_resume((rc_stretch){RC_IN_OPERATION, call});
    rc_intervals *ops = &call->marks.ops;
    if (add_interval(call, ops)) ops->at[ops->count - 1].from = mark(call);
}

void rc_measure_end_op(recoup_tape *call) {
    rc_tape *tape = &call->tape;
    if (!tape->is_measured || !tape->op.is_open || tape->phase != RC_RECORDING) return;
    end_interval(call, &call->marks.ops);
    find_plausible(tape->meter, WORKSPACE_IN_VALUES * tape->largest_bytes);
    tape->graph.ops[tape->graph.op_count - 1].workspace_bytes = rc_meter_read(tape->meter);
}

bool rc_measure_add_event(recoup_tape *call, recoup_id ticket, recoup_event_kind kind) {
    rc_tape *tape = &call->tape;
    if (tape->tickets.at[ticket].has_last_event) return false;
    tape->tickets.at[ticket].has_last_event = kind != RECOUP_EVENT_USE;
    call->events_seen++;
    if (!tape->is_measured) return false;
    if (!RC_GRAPH_ROOM(tape, events, event_room, tape->graph.event_count + 1)) {
        call->ledger->step.is_spoiled = true; /* which only costs the profile */
        return false;
    }
    tape->graph.events[tape->graph.event_count++] = (recoup_event){.save = ticket, .kind = kind};
    add_interval(call, &call->marks.events);
    return true;
}

void rc_measure_begin_event(recoup_tape *call, int64_t level_bytes) {
    recoup_event *event = &call->tape.graph.events[call->tape.graph.event_count - 1];
    event->level_bytes = level_bytes;
    event->peak_bytes = RC_NO_BYTES;
    rc_measure_resume((rc_stretch){RC_IN_EVENT, call});
    if (call->is_timed) call->marks.events.at[call->marks.events.count - 1].from = mark(call);
}

void rc_measure_end_event(recoup_tape *call) { end_interval(call, &call->marks.events); }
