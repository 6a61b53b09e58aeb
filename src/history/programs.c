#include "history/programs.h"

#include "base/error.h"
#include "graph/graph.h"
#include "graph/model.h"

/* A much smaller call's backward memory is mostly its weights' gradients. Scaled up, those would
 * hide the real peak, so beyond this ratio of sizes the estimate of graph/model.c is used. */
#define MOST_BORROWED_GROWTH 2.0

void rc_programs_note_change(rc_programs *programs, rc_program *program) {
    rc_options_clear(&program->frontier);
    programs->changes++;
}

/* Adds a program with a copy of `graph`, and otherwise as `like`. */
static recoup_status add_program(rc_programs *programs, const recoup_graph *graph,
                                 const rc_program *like, const uint64_t *signatures,
                                 rc_program **program) {
    if (!RC_RESERVE(programs->all, programs->all.count + 1)) return rc_no_memory();
    rc_program *made = NULL;
    RC_TRY(rc_program_new(graph, &made));
    made->structure = like->structure;
    made->sizes = like->sizes;
    made->accumulating = like->accumulating;
    made->measured_steps = like->measured_steps;
    made->measured_in = like->measured_in;
    made->signatures = rc_duplicate(signatures, graph->op_count, sizeof *signatures);
    if (!made->signatures) {
        rc_program_release(made);
        return rc_no_memory();
    }
    *program = programs->all.at[programs->all.count++] = made;
    return RECOUP_OK;
}

static void take_forward_curve(const rc_sample *sample, recoup_graph *graph) {
    const recoup_graph *seen = sample->graph;
    for (recoup_id id = 0; id < graph->op_count; id++) {
        graph->ops[id].peak_bytes =
            RC_MAX(seen->ops[id].peak_bytes - sample->entry_level_bytes, -RC_MAX_BYTES);
        graph->ops[id].workspace_bytes = seen->ops[id].workspace_bytes;
    }
    for (recoup_id id = 0; id < graph->value_count; id++)
        graph->values[id].dies_at = seen->values[id].dies_at;
}

static recoup_status new_program(rc_programs *programs, const rc_sample *sample,
                                 const recoup_device *device, const rc_program *like,
                                 rc_program **program) {
    rc_program *made = NULL;
    RC_TRY(add_program(programs, sample->graph, like, sample->signatures, &made));
    recoup_graph *graph = &made->graph;
    take_forward_curve(sample, graph);
    for (recoup_id id = 0; id < graph->op_count; id++)
        graph->ops[id].seconds = rc_model_op_seconds(graph, &graph->ops[id], device);
    recoup_status status = rc_model_backward(graph);
    if (status == RECOUP_OK)
        *program = made;
    else
        rc_program_release(programs->all.at[--programs->all.count]);
    return status;
}

static void merge_forward(rc_programs *programs, const rc_sample *sample, rc_program *program) {
    recoup_graph *graph = &program->graph;
    bool differs = false;
    if (program->measured_in != sample->step_number && program->measured_steps < RC_MEASUREMENTS) {
        program->measured_in = sample->step_number;
        program->measured_steps++;
        take_forward_curve(sample, graph);
        differs = true;
    }
    for (recoup_id id = 0; id < graph->value_count; id++) {
        const recoup_value *seen = &sample->graph->values[id];
        recoup_value *value = &graph->values[id];
        differs |= (seen->flags & ~value->flags & RECOUP_SHARED) || seen->dies_at < value->dies_at;
        value->flags |= seen->flags & RECOUP_SHARED;
        value->dies_at = RC_MIN(value->dies_at, seen->dies_at);
    }
    if (differs) rc_programs_note_change(programs, program);
}

recoup_status rc_programs_learn_forward(rc_programs *programs, const rc_sample *sample,
                                        const recoup_device *device, rc_call *call) {
    rc_program like = {.structure = sample->structure,
                       .sizes = rc_graph_hash_sizes(sample->graph),
                       .accumulating = call->accumulating,
                       .measured_steps = 1,
                       .measured_in = sample->step_number};
    rc_program *program = sample->expected;
    if (program && !rc_same_sizes(program, &like)) program = NULL;
    for (size_t i = 0; i < programs->all.count && !program; i++)
        if (rc_same_sizes(programs->all.at[i], &like)) program = programs->all.at[i];
    if (program)
        merge_forward(programs, sample, program);
    else
        RC_TRY(new_program(programs, sample, device, &like, &program));
    call->program = rc_program_retain(program);
    return RECOUP_OK;
}

recoup_status rc_programs_borrow_backward(const rc_programs *programs, rc_program *program,
                                          const recoup_device *device) {
    if (program->backward || program->borrowed) return RECOUP_OK;
    const rc_program *donor = NULL;
    double best = 0;
    for (size_t i = 0; i < programs->all.count; i++) {
        const rc_program *other = programs->all.at[i];
        /* A backward that added to existing gradients understates one that allocates them. */
        if (other->structure != program->structure || !other->backward ||
            (other->accumulating && !program->accumulating))
            continue;
        double growth = rc_model_growth(&program->graph, &other->graph);
        double nearness = growth <= 1 ? growth : 1 / (growth * growth);
        if (nearness <= best || growth > MOST_BORROWED_GROWTH) continue;
        donor = other;
        best = nearness;
    }
    if (!donor) return RECOUP_OK;
    RC_TRY(rc_model_from_donor(&program->graph, &donor->graph, device));
    rc_options_clear(&program->frontier);
    program->borrowed = true;
    return RECOUP_OK;
}

int64_t rc_forward_level_bytes(const rc_program *program, const recoup_graph *measured) {
    const recoup_graph *graph = &program->graph;
    int64_t level_bytes = -RC_MAX_BYTES;
    for (recoup_id id = 0; id < graph->op_count; id++)
        level_bytes = RC_MAX(level_bytes, measured->ops[id].peak_bytes - graph->ops[id].peak_bytes);
    return level_bytes;
}

static recoup_status take_backward_curve(rc_programs *programs, const rc_sample *sample,
                                         rc_program *program) {
    const recoup_graph *seen = sample->graph;
    recoup_graph *graph = &program->graph;
    recoup_event *events = rc_duplicate(seen->events, seen->event_count, sizeof *events);
    if (!events) return rc_no_memory();
    bool is_same_order = program->backward == rc_graph_hash_backward(seen) + 1;
    int64_t level_bytes = RC_NO_BYTES;
    for (int32_t i = 0; i < seen->event_count; i++) {
        if (is_same_order) events[i].seconds = graph->events[i].seconds;
        if (events[i].kind == RECOUP_EVENT_EARLY_DROP) continue;
        if (level_bytes == RC_NO_BYTES) level_bytes = events[i].level_bytes;
        events[i].level_bytes -= level_bytes;
        events[i].peak_bytes -= level_bytes;
    }
    rc_free(graph->events);
    graph->events = events;
    graph->event_count = seen->event_count;
    graph->flags = (graph->flags & ~(uint32_t)RECOUP_RETAINED) | (seen->flags & RECOUP_RETAINED);
    if (!is_same_order) {
        rc_model_event_seconds(graph);
        program->timed_steps = 0;
    }
    program->backward = rc_graph_hash_backward(graph) + 1;
    program->backward_in = sample->step_number;
    rc_programs_note_change(programs, program);
    return RECOUP_OK;
}

/* Calls that agree in forward may still differ in what backward asks of them. */
static recoup_status find_variant(rc_programs *programs, const rc_sample *sample, rc_call *call) {
    rc_program *program = call->program;
    uint64_t backward = rc_graph_hash_backward(sample->graph) + 1;
    rc_program *variant = program->backward == backward || !program->backward ? program : NULL;
    for (size_t i = 0; i < programs->all.count && !variant; i++) {
        rc_program *other = programs->all.at[i];
        if (rc_same_sizes(other, program) && other->backward == backward) variant = other;
    }
    if (!variant)
        RC_TRY(add_program(programs, &program->graph, program, program->signatures, &variant));
    uint64_t number = sample->step_number;
    if (variant->backward != backward ||
        (variant->measured_in == number && variant->backward_in != number))
        RC_TRY(take_backward_curve(programs, sample, variant));
    call->program = rc_program_retain(variant);
    rc_program_release(program);
    return RECOUP_OK;
}

recoup_status rc_programs_learn_backward(rc_programs *programs, const rc_sample *sample,
                                         rc_call *call) {
    RC_TRY(find_variant(programs, sample, call));
    const recoup_graph *graph = &call->program->graph;
    int64_t level_bytes = sample->has_backward ? -RC_MAX_BYTES : 0;
    for (int32_t i = 0; i < graph->event_count; i++) {
        const recoup_event *seen = &sample->graph->events[i];
        if (seen->kind == RECOUP_EVENT_EARLY_DROP) continue;
        level_bytes = RC_MAX(level_bytes, seen->level_bytes - graph->events[i].level_bytes);
        level_bytes = RC_MAX(level_bytes, seen->peak_bytes - graph->events[i].peak_bytes);
    }
    call->measured.backward_level_bytes = level_bytes;
    return RECOUP_OK;
}

void rc_programs_prune(rc_programs *programs) {
    size_t remaining = 0;
    for (size_t i = 0; i < programs->all.count; i++) {
        rc_program *program = programs->all.at[i];
        if (program->references > 1)
            programs->all.at[remaining++] = program;
        else
            rc_program_release(program);
    }
    programs->all.count = remaining;
}
