/* The tensor library's requests in backward. The tape restores values; the step measures and
 * prefetches. */
#include "step/guard.h"
#include "step/measure.h"
#include "step/schedule.h"
#include "step/step.h"
#include "tape/restore.h"

bool recoup_ticket_is_read_later(recoup_tape *call, recoup_id ticket, recoup_id first,
                                 recoup_id last) {
    return rc_tape_has_ticket(&call->tape, ticket) &&
           rc_tape_is_read_later(&call->tape, ticket, first, last);
}

/* Values restored before running out of memory are kept, so the next try goes on from there. */
static recoup_status restore(recoup_tape *call, recoup_id ticket, bool retain, void **buffer) {
    const rc_tape *tape = &call->tape;
    /* A re-run that communicates is never retried: other ranks would not repeat its collectives. */
    rc_tries tries = {.is_last = tape->rerun && (tape->graph.flags & RECOUP_COMMUNICATES)};
    recoup_status status = RECOUP_OK;
    do {
        status = rc_tape_restore(&call->tape, ticket, retain, buffer);
    } while (rc_step_recovers(call->ledger, status, &tries));
    return status;
}

static recoup_status restore_in_step(recoup_tape *call, recoup_id ticket, bool retain,
                                     void **buffer) {
    recoup_ledger *ledger = call->ledger;
    rc_step_state *step = &ledger->step;
    if (step->current) rc_measure_end_event(step->current);
    rc_measure_pause(ledger);
    if (step->current != call) RC_TRY(rc_step_turn_to(call));
    if (retain) call->tape.graph.flags |= RECOUP_RETAINED;
    int64_t level_bytes = step->meter.level_bytes;
    rc_moment now = rc_backward_moment(call->number, call->events_seen);
    bool is_filed = rc_measure_add_event(call, ticket, RECOUP_EVENT_USE);
    rc_schedule_advance(ledger, now);
    recoup_status status = restore(call, ticket, retain, buffer);
    call->has_backward = true;
    step->is_spoiled |= status != RECOUP_OK;
    if (is_filed) rc_measure_begin_event(call, level_bytes);
    /* budget/controller.c needs readings near the peak to see how a new plan fragments memory. */
    if (!is_filed && step->forecast.is_new && call->client->start.cap_bytes)
        rc_meter_read(&step->meter);
    return status;
}

recoup_status recoup_ticket_restore(recoup_tape *call, recoup_id ticket, bool retain,
                                    void **buffer) {
    recoup_ledger *ledger = call->ledger;
    if (!rc_tape_has_ticket(&call->tape, ticket))
        return rc_fail(RECOUP_INVALID, "there is no ticket %d", ticket);
    if (call->tape.phase != RC_RECORDING) {
        rc_step_revisit(ledger, rc_is_in_step(call) ? NULL : call);
        if (rc_is_in_step(call))
            return rc_checked(ledger, restore_in_step(call, ticket, retain, buffer));
    }
    return rc_checked(ledger, restore(call, ticket, retain, buffer));
}

static void drop(recoup_tape *call, recoup_id ticket) {
    rc_tape_drop(&call->tape, ticket);
    rc_step_retire_if_done(call);
}

static void put_back(recoup_tape *call, recoup_id ticket) { rc_tape_put_back(&call->tape, ticket); }

typedef void ticket_action(recoup_tape *call, recoup_id ticket);

/* Plans take a ticket that is put back for a dropped one, in a graph that is RECOUP_RETAINED. */
static void end_in_its_backward(recoup_tape *call, recoup_id ticket, ticket_action *end) {
    recoup_ledger *ledger = call->ledger;
    rc_measure_end_event(call);
    rc_measure_pause(ledger);
    int64_t level_bytes = ledger->step.meter.level_bytes;
    rc_moment now = rc_backward_moment(call->number, call->events_seen);
    bool is_filed = rc_measure_add_event(call, ticket, RECOUP_EVENT_DROP);
    end(call, ticket);
    if (call->tape.phase == RC_RETIRED) rc_guard_after_backward(call);
    rc_schedule_advance(ledger, now);
    if (is_filed) rc_measure_begin_event(call, level_bytes);
}

void recoup_ticket_drop(recoup_tape *call, recoup_id ticket) {
    recoup_ledger *ledger = call->ledger;
    if (!rc_tape_has_ticket(&call->tape, ticket)) return;
    if (!rc_is_in_step(call)) {
        drop(call, ticket); /* the call may be gone, and the ledger with it */
        return;
    }
    if (ledger->step.current == call) {
        end_in_its_backward(call, ticket, drop);
    } else {
        rc_stretch stretch = rc_measure_pause(ledger);
        if (!call->has_backward) rc_measure_add_event(call, ticket, RECOUP_EVENT_EARLY_DROP);
        drop(call, ticket);
        rc_measure_resume(stretch);
    }
    rc_check(ledger);
}

void recoup_tape_put_back(recoup_tape *call, recoup_id first) {
    for (recoup_id ticket = RC_MAX(first, 0); ticket < call->tape.graph.save_count; ticket++) {
        if (!rc_tape_can_put_back(&call->tape, ticket)) continue;
        if (call->ledger->step.current == call)
            end_in_its_backward(call, ticket, put_back);
        else
            put_back(call, ticket);
    }
    rc_check(call->ledger);
}

void recoup_tape_note_rerun(recoup_tape *call, int64_t bytes) {
    const rc_program *program = call->way == RECOUP_WAY_TAPE ? NULL : call->info.program;
    const recoup_graph *graph = program ? &program->graph : &call->tape.graph;
    call->was_rerun_by_host = true;
    call->tape.bytes.recomputed_bytes += bytes;
    for (recoup_id id = 0; id < graph->op_count; id++)
        call->ledger->device.costs.replay_flops += graph->ops[id].flops;
}
