#include "tape/close.h"

#include "base/hash.h"
#include "tape/cell.h"
#include "tape/replay.h"
#include "tape/shed.h"

/* Whether the value is in the storage of an unshared argument. The caller still holds that storage
 * when the call ends, and releases it right after. */
static bool is_in_own_argument(const recoup_graph *graph, recoup_id id) {
    while (graph->values[id].replaces != RECOUP_NONE) id = graph->values[id].replaces;
    return (graph->values[id].flags & (RECOUP_ARGUMENT | RECOUP_SHARED)) == RECOUP_ARGUMENT;
}

/* An opaque value that outlives the call without being its result belongs to the model. */
static void find_shared(rc_tape *tape) {
    for (recoup_id id = 0; id < tape->graph.value_count; id++) {
        recoup_value *value = &tape->graph.values[id];
        const rc_cell *cell = &tape->cells.at[id];
        if (value->maker != RECOUP_NONE || !rc_rerun_makes(value) || cell->is_result ||
            cell->is_ours_alone || !cell->place.buffer || cell->place.parcel ||
            is_in_own_argument(&tape->graph, id))
            continue;
        if (tape->device->host.is_in_use(tape->host_call, id, cell->place.buffer))
            value->flags |= RECOUP_SHARED;
    }
}

static void close_value(rc_tape *tape, recoup_id id) {
    const recoup_host *host = &tape->device->host;
    recoup_value *value = &tape->graph.values[id];
    rc_cell *cell = &tape->cells.at[id];
    value->dies_at = RC_MIN(value->dies_at, tape->graph.op_count);
    value->first_use_at = RC_MIN(value->first_use_at, tape->graph.op_count);
    if (!cell->place.buffer) return;
    /* The tape knows of all writes so far, so reset the host's check to report only later ones. */
    if (host->is_changed) (void)host->is_changed(cell->place.buffer);
    if (tape->is_measured) return;
    cell->is_ours_alone = true;
    rc_cell_count(tape, id);
}

void rc_tape_close(rc_tape *tape, const recoup_exit *exit) {
    recoup_graph *graph = &tape->graph;
    for (size_t i = 0; i < exit->result_count; i++)
        if (exit->results[i] >= 0 && exit->results[i] < graph->value_count)
            tape->cells.at[exit->results[i]].is_result = true;
    if (!tape->is_untaped) find_shared(tape);
    graph->flags |= exit->flags & (RECOUP_RERUNNABLE | RECOUP_COMMUNICATES);
    /* The host reports RECOUP_RERUNNABLE only if the plan allowed a re-run. Otherwise the flag is
     * copied from the guide, so that the plan does not make the call look like another program. */
    if (!tape->may_rerun && tape->guide.program && !tape->has_strayed)
        graph->flags |= tape->guide.program->graph.flags & RECOUP_RERUNNABLE;
    for (recoup_id id = 0; id < graph->value_count; id++) close_value(tape, id);
    /* Only the end of a call shows whether it can be re-run, so all that it saves is held until
     * then. That takes no more memory than the re-run will. */
    if (!(graph->flags & RECOUP_RERUNNABLE)) tape->rerun = false;
    tape->can_rerun_later =
        exit->can_rerun_later && tape->may_rerun && tape->rule == RC_RULE_PLANNED &&
        (graph->flags & (RECOUP_RERUNNABLE | RECOUP_COMMUNICATES)) == RECOUP_RERUNNABLE;
    tape->signature = rc_mix(tape->signature, graph->flags);
    tape->phase = RC_WATCHING;
}

recoup_status rc_tape_trim_to_needs(rc_tape *tape) {
    const recoup_graph *graph = &tape->graph;
    /* Ranks must start a re-run at the same ticket, whatever each of them had held until here. */
    for (recoup_id id = 0; tape->rerun && id < graph->value_count; id++)
        if (rc_rerun_makes(&graph->values[id]) &&
            !(rc_is_reusable(graph, id) && rc_tape_hands_to_rerun(tape, id)))
            rc_cell_empty(tape, id);
    tape->can_rerun_later &= !tape->rerun;
    if (tape->meter && (tape->holding >= RC_HOLDS_GUIDE_AND_RESERVES || tape->can_rerun_later))
        rc_tape_mark_reserves(tape);
    return rc_tape_rewalk(tape);
}
