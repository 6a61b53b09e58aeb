#include "plan/profile.h"

#include <string.h>

#include "base/error.h"
#include "graph/graph.h"

recoup_status rc_program_new(const recoup_graph *graph, rc_program **program) {
    rc_program *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->references = 1;
    recoup_status status = rc_graph_copy(graph, &made->graph);
    if (status == RECOUP_OK)
        *program = made;
    else
        rc_free(made);
    return status;
}

rc_program *rc_program_retain(rc_program *program) {
    if (program) program->references++;
    return program;
}

void rc_program_release(rc_program *program) {
    if (!program || --program->references) return;
    rc_graph_clear(&program->graph);
    rc_options_clear(&program->frontier);
    rc_free(program->signatures);
    rc_free(program);
}

static recoup_status add_menu(rc_program *program, unsigned families) {
    rc_options *all = &program->frontier;
    size_t firsts[RC_FAMILY_SETS];
    for (size_t i = 0; i < RC_FAMILY_SETS; i++)
        firsts[i] = program->menus[i].count ? (size_t)(program->menus[i].at - all->at) : all->count;
    rc_options found = {0};
    RC_TRY(rc_frontier_find(&program->graph, families, &found));
    if (!RC_RESERVE(*all, all->count + found.count)) {
        rc_options_clear(&found);
        return rc_no_memory();
    }
    for (size_t i = 0; i < found.count; i++) all->at[all->count++] = found.at[i];
    rc_free(found.at);
    program->menus[families].count = found.count;
    for (size_t i = 0; i < RC_FAMILY_SETS; i++) program->menus[i].at = all->at + firsts[i];
    return RECOUP_OK;
}

recoup_status rc_program_options(rc_program *program, unsigned families,
                                 const rc_options **options) {
    if (!program->frontier.count) memset(program->menus, 0, sizeof program->menus);
    if (!program->menus[families].count) RC_TRY(add_menu(program, families));
    *options = &program->menus[families];
    return RECOUP_OK;
}

recoup_status rc_profile_append(recoup_profile *profile, const rc_call *call) {
    if (!RC_PUSH(profile->calls, *call)) return rc_no_memory();
    rc_program_retain(call->program);
    return RECOUP_OK;
}

void rc_profile_clear(recoup_profile *profile) {
    for (size_t i = 0; i < profile->calls.count; i++)
        rc_program_release(profile->calls.at[i].program);
    for (size_t i = 0; i < profile->programs.count; i++)
        rc_program_release(profile->programs.at[i]);
    rc_free(profile->calls.at);
    rc_free((void *)profile->programs.at);
    *profile = (recoup_profile){0};
}

void recoup_profile_free(recoup_profile *profile) {
    if (!profile) return;
    rc_profile_clear(profile);
    rc_free(profile);
}

static recoup_status add_graph(recoup_profile *profile, const recoup_graph *graph) {
    if (!RC_RESERVE(profile->programs, profile->programs.count + 1)) return rc_no_memory();
    RC_TRY(rc_program_new(graph, &profile->programs.at[profile->programs.count]));
    profile->programs.count++;
    return RECOUP_OK;
}

static bool is_level(int64_t bytes) { return bytes >= -RC_MAX_BYTES && bytes <= RC_MAX_BYTES; }

static recoup_status add_call(recoup_profile *profile, const recoup_call *call) {
    size_t number = profile->calls.count;
    if (call->graph < 0 || (size_t)call->graph >= profile->programs.count)
        return rc_fail(RECOUP_INVALID, "call %zu: there is no graph %d", number, call->graph);
    if (call->block < 0 || call->block >= RC_MAX_CALLS || call->index < 0 ||
        !is_level(call->forward_level_bytes) || !is_level(call->backward_level_bytes) ||
        !is_level(call->after_forward_bytes) || !is_level(call->after_backward_bytes) ||
        call->weight_bytes < 0 || call->weight_bytes > RC_MAX_BYTES)
        return rc_fail(RECOUP_INVALID, "call %zu: a number is out of range", number);
    rc_call added = {.measured = *call, .program = profile->programs.at[call->graph], .scale = 1};
    uint32_t flags = added.program->graph.flags & (RECOUP_RERUNNABLE | RECOUP_COMMUNICATES);
    added.can_checkpoint = flags == RECOUP_RERUNNABLE;
    return rc_profile_append(profile, &added);
}

static recoup_status check_size(const recoup_profile *profile) {
    int64_t points = 0;
    for (size_t i = 0; i < profile->calls.count; i++) {
        const recoup_graph *graph = &profile->calls.at[i].program->graph;
        points += rc_point_count(graph) + graph->value_count;
    }
    if (points <= 4 * (int64_t)RC_MAX_COUNT) return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "the step has over %d values, operations and events",
                   4 * RC_MAX_COUNT);
}

recoup_status recoup_profile_new(const recoup_graph *graphs, size_t graph_count,
                                 const recoup_call *calls, size_t call_count, int64_t lead_in_bytes,
                                 recoup_profile **profile) {
    if (!graphs || !calls || !profile || call_count == 0 || call_count > RC_MAX_CALLS)
        return rc_fail(RECOUP_INVALID, "a profile needs graphs, and 1 to %d calls", RC_MAX_CALLS);
    if (!is_level(lead_in_bytes)) return rc_fail(RECOUP_INVALID, "the lead-in is out of range");
    recoup_profile *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->lead_in_bytes = lead_in_bytes;
    recoup_status status = RECOUP_OK;
    for (size_t i = 0; i < graph_count && status == RECOUP_OK; i++) {
        status = rc_graph_check(&graphs[i]);
        if (status == RECOUP_OK)
            status = add_graph(made, &graphs[i]);
        else
            rc_note_error("graph %zu: %s", i, recoup_last_error());
    }
    for (size_t i = 0; i < call_count && status == RECOUP_OK; i++)
        status = add_call(made, &calls[i]);
    if (status == RECOUP_OK) status = check_size(made);
    if (status == RECOUP_OK)
        *profile = made;
    else
        recoup_profile_free(made);
    return status;
}

static recoup_status export_call(const recoup_profile *profile, size_t index,
                                 recoup_profile *copy) {
    rc_call call = profile->calls.at[index];
    size_t first = 0;
    while (profile->calls.at[first].program != call.program) first++;
    if (first == index) {
        call.measured.graph = (int32_t)copy->programs.count;
        RC_TRY(add_graph(copy, &call.program->graph));
        copy->programs.at[call.measured.graph]->structure = call.program->structure;
    } else {
        call.measured.graph = copy->calls.at[first].measured.graph;
    }
    call.program = copy->programs.at[call.measured.graph];
    return rc_profile_append(copy, &call);
}

recoup_status rc_profile_export(const recoup_profile *profile, recoup_profile **copy) {
    recoup_profile *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->lead_in_bytes = profile->lead_in_bytes;
    recoup_status status = RECOUP_OK;
    for (size_t i = 0; i < profile->calls.count && status == RECOUP_OK; i++)
        status = export_call(profile, i, made);
    if (status == RECOUP_OK)
        *copy = made;
    else
        recoup_profile_free(made);
    return status;
}

int64_t recoup_profile_lead_in_bytes(const recoup_profile *profile) {
    return profile->lead_in_bytes;
}

const recoup_graph *recoup_profile_graph(const recoup_profile *profile, size_t index) {
    return index < profile->programs.count ? &profile->programs.at[index]->graph : NULL;
}

const recoup_call *recoup_profile_call(const recoup_profile *profile, size_t index) {
    return index < profile->calls.count ? &profile->calls.at[index].measured : NULL;
}

uint64_t recoup_profile_structure(const recoup_profile *profile, size_t graph) {
    return graph < profile->programs.count ? profile->programs.at[graph]->structure : 0;
}
