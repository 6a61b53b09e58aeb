#include "tape/restore.h"

#include "tape/cell.h"
#include "tape/record.h"
#include "tape/replay.h"
#include "tape/shed.h"
#include "tape/watch.h"

static recoup_status restore_in_backward(rc_tape *tape, recoup_id ticket, bool retain) {
    RC_TRY(rc_tape_end_watch(tape));
    if (tape->phase == RC_WAITING) rc_tape_free_reserves(tape);
    if (!tape->walk.graph) RC_TRY(rc_tape_rewalk(tape));
    if (!retain) rc_tape_evict(tape);
    /* A pass that does not retain the graph frees its replays' inputs, so the tape can never go
     * back to RC_RETAINED, in which replayed values are evicted. */
    if (tape->phase != RC_CONSUMED) tape->phase = retain ? RC_RETAINED : RC_CONSUMED;
    tape->walk.retain = tape->phase == RC_RETAINED;
    recoup_id value = tape->graph.saves[ticket].value;
    rc_ticket_state *state = &tape->tickets.at[ticket].state;
    if (*state == RC_TICKET_USED) return RECOUP_OK;
    if (*state == RC_TICKET_PUT_BACK) rc_walk_add_ticket(&tape->walk, value);
    *state = RC_TICKET_UNUSED;
    RC_TRY(rc_walk_restore(&tape->walk, value));
    *state = RC_TICKET_USED;
    return RECOUP_OK;
}

recoup_status rc_tape_restore(rc_tape *tape, recoup_id ticket, bool retain, void **buffer) {
    recoup_id value = tape->graph.saves[ticket].value;
    RC_TRY(tape->phase == RC_RECORDING ? rc_tape_restore_early(tape, value)
                                       : restore_in_backward(tape, ticket, retain));
    if (tape->cells.at[value].is_lost)
        return rc_fail(RECOUP_LOST, "it was changed in place while it was being offloaded");
    *buffer = tape->cells.at[value].place.buffer;
    return RECOUP_OK;
}

static bool is_other(const rc_tape *tape, recoup_id ticket, recoup_id first, recoup_id last) {
    const rc_ticket *other = &tape->tickets.at[ticket];
    return (ticket < first || ticket > last) && other->state < RC_TICKET_PUT_BACK &&
           !other->is_hosts;
}

bool rc_tape_is_read_later(rc_tape *tape, recoup_id ticket, recoup_id first, recoup_id last) {
    const recoup_graph *graph = &tape->graph;
    if (!tape->walk.graph) return false;
    recoup_id value = graph->saves[ticket].value;
    const rc_slot *slot = &tape->walk.slots[value];
    const rc_cell *cell = &tape->cells.at[value];
    /* Another pass would make everything again from what is kept. */
    if (tape->walk.retain && slot->kept && tape->bytes.recomputed_bytes &&
        (cell->is_read || tape->rerun))
        return true;
    if (!tape->walk.retain && slot->claims <= 1 + cell->host_tickets) return false;
    bool *others = NULL;
    if (!RC_NEW(others, graph->save_count)) return true;
    bool is_read = false;
    for (recoup_id id = 0; id < graph->save_count; id++) {
        others[id] = is_other(tape, id, first, last);
        is_read |= others[id] && graph->saves[id].value == value;
    }
    is_read = is_read || rc_walk_reads(&tape->walk, others, value);
    rc_free(others);
    return is_read;
}

static void end_claim(rc_tape *tape, recoup_id ticket, rc_ticket_state next) {
    recoup_id value = tape->graph.saves[ticket].value;
    rc_ticket_state *state = &tape->tickets.at[ticket].state;
    if (tape->walk.graph && *state != RC_TICKET_PUT_BACK) {
        if (*state == RC_TICKET_USED) rc_walk_unpin(&tape->walk, value);
        rc_walk_drop_ticket(&tape->walk, value);
    }
    *state = next;
}

void rc_tape_put_back(rc_tape *tape, recoup_id ticket) {
    end_claim(tape, ticket, RC_TICKET_PUT_BACK);
}

void rc_tape_drop(rc_tape *tape, recoup_id ticket) {
    recoup_id value = tape->graph.saves[ticket].value;
    const rc_ticket *dropped = &tape->tickets.at[ticket];
    end_claim(tape, ticket, RC_TICKET_DROPPED);
    tape->cells.at[value].tickets--;
    tape->cells.at[value].host_tickets -= dropped->is_hosts;
    tape->live_tickets--;
    if (tape->phase == RC_RECORDING) rc_record_let_go(tape, value);
}

void rc_tape_retire(rc_tape *tape) {
    const recoup_host *host = &tape->device->host;
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        rc_cell *cell = &tape->cells.at[id];
        if (cell->anchor) host->release(cell->anchor);
        cell->anchor = NULL;
        cell->lacks_anchor = false;
        if (rc_cell_is_held(cell) || cell->counted_bytes) rc_cell_empty(tape, id);
    }
    rc_walk_clear(&tape->walk);
    tape->living.count = 0;
    tape->phase = RC_RETIRED;
    if (host->forget) host->forget(tape->host_call);
}

void rc_tape_leave_step(rc_tape *tape) {
    rc_guide_drop_routes(&tape->guide);
    rc_tape_settle_due(tape, RC_NEVER);
    (void)rc_tape_end_watch(tape); /* can only fail to offload */
    /* Free values that were prefetched but never used. Their tier still has them. */
    for (recoup_id id = 0; tape->walk.graph && id < tape->graph.value_count; id++)
        if (tape->cells.at[id].place.motion == RC_COMING_IN) rc_cell_release(tape, id);
    rc_tape_free_reserves(tape);
    rc_tape_evict(tape);
    tape->meter = NULL;
    tape->is_measured = false;
}
