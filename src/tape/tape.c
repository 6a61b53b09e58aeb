#include "tape/tape.h"

#include <assert.h>

uint8_t *rc_tape_fates(const rc_tape *tape) {
    uint8_t *fates = rc_calloc(tape->graph.value_count, 1);
    for (recoup_id id = 0; fates && id < tape->graph.value_count; id++) {
        const rc_cell *cell = &tape->cells.at[id];
        if (cell->place.parcel)
            fates[id] = RECOUP_OFFLOAD;
        else if (cell->place.buffer)
            fates[id] = RECOUP_KEEP;
        else if (cell->is_remade_each_use && !tape->rerun)
            fates[id] = RECOUP_RECOMPUTE_EACH;
    }
    return fates;
}

void rc_tape_free_values(rc_tape *tape) {
    recoup_graph *graph = &tape->graph;
    RC_CLEAR(tape->signatures);
    RC_CLEAR(tape->cells);
    RC_CLEAR(tape->tickets);
    RC_CLEAR(tape->living);
    RC_CLEAR(tape->outgoing);
    rc_free(graph->values);
    rc_free(graph->edges);
    rc_free(graph->saves);
    *graph = (recoup_graph){.ops = graph->ops,
                            .op_count = graph->op_count,
                            .events = graph->events,
                            .event_count = graph->event_count,
                            .flags = graph->flags};
}

void rc_tape_clear(rc_tape *tape) {
    rc_guide_clear(&tape->guide);
    rc_tape_free_values(tape);
    rc_graph_clear(&tape->graph);
}

#ifndef NDEBUG
static void check_cell(const rc_tape *tape, recoup_id id) {
    const rc_cell *cell = &tape->cells.at[id];
    assert(cell->host_tickets >= 0 && cell->host_tickets <= cell->tickets);
    assert(cell->place.motion == RC_STILL || (cell->place.buffer && cell->place.parcel));
    assert(!cell->spare || tape->phase == RC_WATCHING);
    assert(tape->phase != RC_RETIRED || (!rc_cell_is_held(cell) && !cell->anchor));
    if (!tape->walk.graph) return;
    const rc_slot *slot = &tape->walk.slots[id];
    assert(slot->claims >= (tape->phase == RC_RETAINED ? 0 : cell->tickets));
    assert(!slot->resident || cell->place.buffer);
    assert(!slot->stored || rc_cell_is_held(cell));
}

void rc_tape_check(const rc_tape *tape) {
    assert(tape->cells.count == (size_t)tape->graph.value_count);
    assert(tape->tickets.count == (size_t)tape->graph.save_count);
    int64_t held_bytes = 0;
    int32_t tickets = 0;
    size_t going_out = 0;
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        check_cell(tape, id);
        held_bytes += tape->cells.at[id].counted_bytes;
        tickets += tape->cells.at[id].tickets;
        going_out += tape->cells.at[id].place.motion == RC_GOING_OUT;
    }
    assert(held_bytes == tape->held_bytes);
    assert(going_out == tape->outgoing.count);
    assert(tickets == tape->live_tickets);
    for (recoup_id id = 0; id < tape->graph.save_count; id++)
        tickets -= rc_tape_has_ticket(tape, id);
    assert(tickets == 0);
    assert(tape->phase == RC_RECORDING || (tape->phase == RC_RETIRED) == !tape->live_tickets);
}
#endif
