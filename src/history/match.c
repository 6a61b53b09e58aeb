#include "history/match.h"

#include "base/error.h"
#include "budget/limit.h"
#include "graph/model.h"

/* A call that accumulated into existing gradients cannot predict a call that allocates new ones. */
static bool can_stand_for(const rc_call *traced, const rc_call *call) {
    return rc_same_block(traced, call) && (call->accumulating || !traced->accumulating) &&
           (!call->program || call->program->structure == traced->program->structure);
}

/* The next traced call of the same block. Calls of other blocks are skipped, as a step may drop
 * layers. Returns the number of calls if there is no match. */
static size_t find_call(const rc_trace *trace, size_t from, const rc_call *call) {
    const recoup_profile *profile = &trace->profile;
    while (from < profile->calls.count && !rc_same_block(&profile->calls.at[from], call)) from++;
    if (from == profile->calls.count || can_stand_for(&profile->calls.at[from], call)) return from;
    return profile->calls.count;
}

static double growth_over(const rc_call *call, const rc_call *traced) {
    if (call->program->sizes == traced->program->sizes) return call->scale / traced->scale;
    return rc_model_growth(&call->program->graph, &traced->program->graph) * call->scale /
           traced->scale;
}

typedef struct likeness {
    size_t remaining; /* calls still to come */
    bool exact;
    double growth;
    uint64_t seen_in;
} likeness;

static bool compare(const rc_trace *trace, const rc_beginning *step, likeness *found) {
    const rc_call *entering = step->entering;
    size_t count = trace->profile.calls.count;
    size_t next = 0;
    *found = (likeness){.exact = true, .seen_in = trace->seen_in};
    for (size_t i = 0; i < step->count; i++) {
        const rc_call *call = &step->calls[i];
        size_t place = call->program ? find_call(trace, next, call) : count;
        if (place == count) return false;
        const rc_call *traced = &trace->profile.calls.at[place];
        found->exact &= place == next && rc_same_input(traced, call) &&
                        rc_same_sizes(traced->program, call->program);
        if (!step->may_scale && (place != next || traced->program->sizes != call->program->sizes))
            return false;
        if (i == 0 || call->program != step->calls[i - 1].program)
            found->growth = RC_MAX(found->growth, growth_over(call, traced));
        next = place + 1;
    }
    if (entering) {
        size_t place = find_call(trace, next, entering);
        if (place == count || trace->profile.calls.at[place].key != entering->key) return false;
        if (!step->may_scale && place != next) return false;
        found->exact &= place == next && rc_same_input(&trace->profile.calls.at[place], entering);
        next = place;
    }
    found->remaining = count - next;
    return true;
}

/* Prefers an exact match, then the shortest trace, then the smallest that is no smaller than the
 * step, then the largest. The shortest is preferred because a step that outlasts its trace can
 * still shed, whereas room saved for calls that never come is wasted. */
static bool is_likelier(const likeness *a, const likeness *b) {
    if (a->exact != b->exact) return a->exact;
    if (a->remaining != b->remaining) return a->remaining < b->remaining;
    if ((a->growth <= 1) != (b->growth <= 1)) return a->growth <= 1;
    if (a->growth != b->growth) return (a->growth > b->growth) == (a->growth <= 1);
    return a->seen_in > b->seen_in;
}

rc_trace *rc_match_trace(const rc_traces *traces, const rc_beginning *step) {
    rc_trace *best = NULL;
    likeness best_likeness = {0};
    for (size_t place = 0; place < traces->count; place++) {
        likeness found;
        if (!compare(traces->at[place], step, &found)) continue;
        if (best && !is_likelier(&found, &best_likeness)) continue;
        best = traces->at[place];
        best_likeness = found;
    }
    return best;
}

bool rc_covers(const rc_call *traced, const rc_call *call) {
    bool covers = call->kind && traced->kind == call->kind && rc_same_block(traced, call) &&
                  traced->accumulating == call->accumulating;
    for (size_t i = 0; covers && i < RECOUP_MAX_SIZES; i++)
        covers = traced->sizes[i] >= call->sizes[i];
    return covers;
}

const rc_call *rc_match_cover(const rc_traces *traces, const rc_call *call) {
    const rc_call *best = NULL;
    for (size_t i = 0; i < traces->count; i++) {
        const rc_call *first = &traces->at[i]->profile.calls.at[0];
        if (traces->at[i]->pace.lent_record_seconds > 0 && rc_covers(first, call) &&
            (!best || first->sizes[0] < best->sizes[0]))
            best = first;
    }
    return best;
}

/* All of `bytes` but `fixed_bytes` grows. */
static int64_t grown(int64_t bytes, int64_t fixed_bytes, double growth) {
    if (bytes <= fixed_bytes) return bytes;
    return fixed_bytes + (int64_t)((double)(bytes - fixed_bytes) * growth);
}

/* The levels of the trace's call `number`. Each call's backward leaves its share of the gradients.
 */
static recoup_call grown_levels(const rc_trace *trace, size_t number, double growth) {
    recoup_call call = trace->profile.calls.at[number].measured;
    size_t count = trace->profile.calls.count;
    int64_t share_bytes = RC_MAX(trace->lasting_bytes, 0) / (int64_t)count;
    int64_t earlier_bytes = share_bytes * (int64_t)(count - 1 - number);
    call.forward_level_bytes = grown(call.forward_level_bytes, 0, growth);
    call.after_forward_bytes = grown(call.after_forward_bytes, 0, growth);
    call.backward_level_bytes = grown(call.backward_level_bytes, earlier_bytes, growth);
    call.after_backward_bytes =
        grown(call.after_backward_bytes, earlier_bytes + share_bytes, growth);
    return call;
}

/* A copy of `past`, a call that has run. Levels that are not measured yet come from `levels`. */
static rc_call completed(const rc_call *past, const rc_call *traced, recoup_call levels) {
    rc_call call = *past;
    if (past->measured.backward_level_bytes != RC_NO_BYTES) return call;
    if (rc_same_sizes(past->program, traced->program)) call.program = traced->program;
    call.measured = levels;
    call.measured.forward_level_bytes = past->measured.forward_level_bytes;
    if (past->measured.after_forward_bytes != RC_NO_BYTES)
        call.measured.after_forward_bytes = past->measured.after_forward_bytes;
    return call;
}

/* If a coming call had the same sizes as an earlier call in the trace, it gets the sizes that the
 * earlier call has in this step. Otherwise it is scaled by `growth`. */
static void substitute(rc_call *call, const rc_trace *trace, const recoup_profile *forecast,
                       size_t past, double growth) {
    size_t next = 0;
    for (size_t i = 0; i < past; i++) {
        const rc_call *now = &forecast->calls.at[i];
        next = find_call(trace, next, now) + 1;
        const rc_call *then = &trace->profile.calls.at[next - 1];
        if (!rc_same_sizes(then->program, call->program) || then->scale != call->scale) continue;
        if (!rc_same_sizes(now->program, call->program)) call->program = now->program;
        call->scale = now->scale;
        return;
    }
    call->scale *= growth;
}

recoup_status rc_match_forecast(const rc_trace *trace, const rc_beginning *step,
                                const rc_programs *programs, const recoup_device *device,
                                recoup_profile *forecast, bool *is_exact) {
    const rc_call *entering = step->entering;
    likeness found;
    if (!compare(trace, step, &found))
        return rc_fail(RECOUP_INVALID, "the trace does not match the step");
    *is_exact = found.exact;
    double growth = found.growth > 1 ? found.growth * RC_GROWTH_CAUTION : 1;
    size_t past = found.exact ? 0 : step->count; /* an exact forecast is the trace itself */
    forecast->lead_in_bytes = past ? step->lead_in_bytes : trace->profile.lead_in_bytes;
    size_t next = 0;
    for (size_t i = 0; i < past; i++, next++) {
        next = find_call(trace, next, &step->calls[i]);
        rc_call call = completed(&step->calls[i], &trace->profile.calls.at[next],
                                 grown_levels(trace, next, growth));
        RC_TRY(rc_programs_borrow_backward(programs, call.program, device));
        RC_TRY(rc_profile_append(forecast, &call));
    }
    if (entering && !found.exact) next = find_call(trace, next, entering);
    for (; next < trace->profile.calls.count; next++) {
        rc_call call = trace->profile.calls.at[next];
        call.estimated = !found.exact;
        if (!found.exact) {
            substitute(&call, trace, forecast, past, growth);
            call.measured = grown_levels(trace, next, growth);
        }
        RC_TRY(rc_profile_append(forecast, &call));
    }
    return RECOUP_OK;
}
