/* Plain training lets the caller write to a block's argument or result afterwards (`x += f(x)`),
 * unless autograd saved that value. A replay may still need the old bytes, and nothing sees such a
 * write coming.
 *
 * So such a value is watched: a spare copy is kept until the next block begins. If the caller does
 * write to the value, it is copied in every later call. An unsaved value that only this block was
 * given is watched in every call, and other values only the first time. A write that no watch sees
 * is an error once, and is then remembered too. Small arguments, small state of the model, and
 * arguments that the block itself has updated, are always copied. A value held only in reserve
 * (`is_reserve`) gets no spare copy: if it is written to, no value that depends on it is shed. */
#include "tape/watch.h"

#include "tape/cell.h"
#include "tape/replay.h"

static bool is_updated_argument(const recoup_graph *graph, recoup_id id) {
    recoup_id first = id;
    while (graph->values[first].replaces != RECOUP_NONE) first = graph->values[first].replaces;
    return first != id && (graph->values[first].flags & RECOUP_ARGUMENT);
}

static recoup_status protect(rc_tape *tape, recoup_id id) {
    const recoup_value *value = &tape->graph.values[id];
    const recoup_host *host = &tape->device->host;
    rc_cell *cell = &tape->cells.at[id];
    rc_writes *writes = tape->writes;
    uint64_t bit = rc_value_bit(id);
    bool is_argument = (value->flags & RECOUP_ARGUMENT) != 0;
    bool is_saved = cell->tickets > cell->host_tickets;
    cell->is_offloaded_later &= rc_is_worth_moving(value);
    if (is_saved && is_argument) writes->watched |= bit; /* plain training forbids a write too */
    bool is_checkpointed = tape->is_untaped && tape->guide.rerun; /* by the tensor library */
    bool is_replayed_from = tape->walk.slots[id].claims > cell->tickets || is_checkpointed;
    if (!cell->place.buffer || cell->is_lost || !(is_replayed_from || cell->is_reserve) ||
        (value->flags & RECOUP_OVERWRITTEN))
        return RECOUP_OK;
    bool is_from_outside = is_argument || (!cell->is_result && (value->flags & RECOUP_SHARED));
    bool is_small_state = is_from_outside && !is_saved && value->bytes <= RC_SMALL_STATE_BYTES;
    if (!is_saved && is_updated_argument(&tape->graph, id)) writes->written |= bit;
    if (is_small_state || (writes->written & bit)) {
        rc_cell_settle_out(tape, id);
        bool copies = cell->place.buffer && (is_small_state || !cell->is_offloaded_later);
        return copies ? rc_cell_copy(tape, id) : RECOUP_OK;
    }
    /* A spare copy costs CPU time, and the block's taped calls have shown no write. */
    if (is_checkpointed) return RECOUP_OK;
    cell->is_unwatched = !is_replayed_from;
    if (cell->is_unwatched || cell->spare || !(is_argument || cell->is_result) ||
        !host->is_changed || !tape->meter)
        return RECOUP_OK;
    cell->is_always_watched = !is_saved && !cell->came_shared;
    if (!cell->is_always_watched && (cell->place.parcel || (writes->watched & bit)))
        return RECOUP_OK;
    cell->spare = host->copy(tape->host_call, cell->place.buffer);
    if (!cell->spare) return rc_fail(RECOUP_HOST, "the host could not copy a value");
    rc_cell_count(tape, id);
    return RECOUP_OK;
}

/* Whether the caller may still write to this argument. A transfer would race with that write. */
static bool may_yet_be_written(const rc_tape *tape, recoup_id id) {
    const rc_cell *cell = &tape->cells.at[id];
    uint64_t known = tape->writes->watched | tape->writes->written;
    return tape->phase == RC_WATCHING && tape->meter && !(known & rc_value_bit(id)) &&
           (tape->graph.values[id].flags & RECOUP_ARGUMENT) && cell->place.buffer;
}

static recoup_status start_late_offloads(rc_tape *tape) {
    bool has_moved = false;
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        const rc_cell *cell = &tape->cells.at[id];
        if (!cell->is_offloaded_later || cell->spare || may_yet_be_written(tape, id)) continue;
        rc_cell_offload(tape, id);
        if (tape->writes->written & rc_value_bit(id)) {
            rc_cell_settle_out(tape, id);
            if (cell->place.buffer) RC_TRY(rc_cell_copy(tape, id));
        }
        has_moved = true;
    }
    return has_moved ? rc_tape_rewalk(tape) : RECOUP_OK;
}

recoup_status rc_tape_begin_watch(rc_tape *tape) {
    for (recoup_id id = 0; id < tape->graph.value_count; id++) RC_TRY(protect(tape, id));
    return start_late_offloads(tape);
}

recoup_status rc_tape_end_watch(rc_tape *tape) {
    if (tape->phase != RC_WATCHING) return RECOUP_OK;
    const recoup_host *host = &tape->device->host;
    bool has_left_tier = false;
    tape->phase = RC_WAITING;
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        rc_cell *cell = &tape->cells.at[id];
        void *spare = cell->spare;
        if (!spare) continue;
        cell->spare = NULL;
        tape->writes->watched |= rc_value_bit(id);
        if (cell->place.buffer) rc_cell_look_for_write(tape, id);
        if (!cell->is_lost) {
            host->release(spare);
            rc_cell_count(tape, id);
            continue;
        }
        if (cell->place.parcel) { /* the write may have come before the transfer read the value */
            rc_cell_empty(tape, id);
            cell->is_offloaded_later = has_left_tier = true;
        }
        cell->is_lost = false;
        void *stream = cell->place.stream; /* the spare was made there, when the call ended */
        rc_cell_adopt(tape, id, spare);
        cell->place.stream = stream;
    }
    if (has_left_tier) RC_TRY(rc_tape_rewalk(tape));
    return start_late_offloads(tape);
}
